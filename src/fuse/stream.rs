//! Reading from the control file and the trace. A waiting reader is a stored reply, not a thread.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use fuser::{Errno, PollNotifier, ReplyData};
use parking_lot::Mutex;

use crate::base::line_queue::LineQueue;

/// The stream that each blocked request waits on, so that it can be interrupted.
#[derive(Default)]
pub struct BlockedReads(Mutex<HashMap<u64, Weak<LineStream>>>);

pub struct LineStream {
    lines: Arc<LineQueue>,
    blocked_reads: Arc<BlockedReads>,
    readers: Mutex<Readers>,
}

#[derive(Default)]
struct Readers {
    blocked: VecDeque<(u64, usize, ReplyData)>,
    poller: Option<PollNotifier>,
}

impl LineStream {
    pub fn new(lines: Arc<LineQueue>, blocked_reads: &Arc<BlockedReads>) -> Arc<Self> {
        let stream = Arc::new(Self { lines, blocked_reads: blocked_reads.clone(), readers: Mutex::default() });
        let listener = Arc::downgrade(&stream);
        stream.lines.listen(move || {
            if let Some(stream) = listener.upgrade() {
                stream.deliver();
            }
        });
        stream
    }

    pub fn read(self: &Arc<Self>, request: u64, size: usize, may_block: bool, reply: ReplyData) {
        let mut readers = self.readers.lock();
        let bytes = self.lines.take(size);
        if !bytes.is_empty() {
            reply.data(&bytes);
        } else if may_block {
            self.blocked_reads.0.lock().insert(request, Arc::downgrade(self));
            readers.blocked.push_back((request, size, reply));
        } else {
            reply.error(Errno::EAGAIN);
        }
    }

    /// Whether there is something to read. If not, `notifier` hears when there is.
    pub fn poll(&self, notifier: PollNotifier) -> bool {
        self.readers.lock().poller = Some(notifier);
        self.lines.unread_bytes() > 0
    }

    fn deliver(&self) {
        let mut readers = self.readers.lock();
        while self.lines.unread_bytes() > 0 {
            let Some((request, size, reply)) = readers.blocked.pop_front() else {
                // The notifier is kept, since edge-triggered epoll does not poll again before it waits.
                if let Some(poller) = readers.poller.clone() {
                    _ = poller.notify();
                }
                return;
            };
            self.blocked_reads.0.lock().remove(&request);
            reply.data(&self.lines.take(size));
        }
    }
}

impl BlockedReads {
    /// False if the request is not blocked.
    pub fn interrupt(&self, request: u64) -> bool {
        let Some(stream) = self.0.lock().remove(&request).and_then(|stream| stream.upgrade()) else { return false };
        let mut readers = stream.readers.lock();
        let index = readers.blocked.iter().position(|blocked| blocked.0 == request);
        if let Some((_, _, reply)) = index.and_then(|index| readers.blocked.remove(index)) {
            reply.error(Errno::EINTR);
        }
        true
    }
}
