//! A bounded queue of text lines for one reader.

use std::collections::VecDeque;
use std::sync::OnceLock;

use parking_lot::Mutex;

#[derive(Default)]
pub struct Feed {
    bytes: Mutex<VecDeque<u8>>,
    listener: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl Feed {
    /// `listener` is called, with no lock held, after each line is added.
    pub fn listen(&self, listener: impl Fn() + Send + Sync + 'static) {
        _ = self.listener.set(Box::new(listener));
    }

    pub fn push(&self, line: &str) {
        self.bytes.lock().extend(line.as_bytes().iter().chain(b"\n"));
        self.listener.get().into_iter().for_each(|listener| listener());
    }

    pub fn unread_bytes(&self) -> usize {
        self.bytes.lock().len()
    }

    /// At most `most` bytes, ending with a whole line where one fits.
    pub fn take(&self, most: usize) -> Vec<u8> {
        let mut bytes = self.bytes.lock();
        let most = most.min(bytes.len());
        let count = bytes.range(..most).rposition(|&byte| byte == b'\n').map_or(most, |end| end + 1);
        bytes.drain(..count).collect()
    }
}
