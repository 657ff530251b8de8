//! A bounded queue of text lines for one reader.

use std::collections::VecDeque;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::measure::Counter;

#[derive(Default)]
pub struct LineQueue {
    /// The unread bytes of this queue, and of those that share the counter.
    total: Arc<Counter>,
    bytes: Mutex<VecDeque<u8>>,
    listener: OnceLock<Box<dyn Fn() + Send + Sync>>,
}

impl LineQueue {
    pub fn counted_in(total: Arc<Counter>) -> Self {
        Self { total, bytes: Mutex::default(), listener: OnceLock::new() }
    }

    /// `listener` is called, with no lock held, after each line is added.
    pub fn listen(&self, listener: impl Fn() + Send + Sync + 'static) {
        _ = self.listener.set(Box::new(listener));
    }

    pub fn push(&self, line: &str) {
        self.total.add(line.len() as u64 + 1);
        self.bytes.lock().extend(line.as_bytes().iter().chain(b"\n"));
        if let Some(listener) = self.listener.get() {
            listener();
        }
    }

    pub fn unread_bytes(&self) -> usize {
        self.bytes.lock().len()
    }

    /// At most `most` bytes, ending with a whole line where one fits.
    pub fn take(&self, most: usize) -> Vec<u8> {
        let mut bytes = self.bytes.lock();
        let most = most.min(bytes.len());
        let count = bytes.range(..most).rposition(|&byte| byte == b'\n').map_or(most, |end| end + 1);
        let taken = bytes.drain(..count).collect();
        if bytes.capacity() > 4 * bytes.len().max(1024) {
            bytes.shrink_to_fit();
        }
        self.total.subtract(count as u64);
        taken
    }
}

impl Drop for LineQueue {
    fn drop(&mut self) {
        self.total.subtract(self.bytes.get_mut().len() as u64);
    }
}
