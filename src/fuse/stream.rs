//! Reading from the control file and the trace. A waiting reader is a parked reply, not a thread.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use fuser::{Errno, PollNotifier, ReplyData};
use parking_lot::Mutex;

use crate::base::feed::Feed;

/// The stream that each parked request waits on, so that it can be interrupted.
#[derive(Default)]
pub struct Waiting(Mutex<HashMap<u64, Weak<Stream>>>);

pub struct Stream {
    feed: Arc<Feed>,
    waiting: Arc<Waiting>,
    readers: Mutex<Readers>,
}

#[derive(Default)]
struct Readers {
    parked: VecDeque<(u64, usize, ReplyData)>,
    poller: Option<PollNotifier>,
}

impl Stream {
    pub fn new(feed: Arc<Feed>, waiting: &Arc<Waiting>) -> Arc<Self> {
        let stream = Arc::new(Self { feed, waiting: waiting.clone(), readers: Mutex::default() });
        let listener = Arc::downgrade(&stream);
        stream.feed.listen(move || listener.upgrade().into_iter().for_each(|stream| stream.deliver()));
        stream
    }

    pub fn read(self: &Arc<Self>, request: u64, size: usize, may_block: bool, reply: ReplyData) {
        let mut readers = self.readers.lock();
        let bytes = self.feed.take(size);
        if !bytes.is_empty() {
            reply.data(&bytes);
        } else if may_block {
            self.waiting.0.lock().insert(request, Arc::downgrade(self));
            readers.parked.push_back((request, size, reply));
        } else {
            reply.error(Errno::EAGAIN);
        }
    }

    /// Whether there is something to read. If not, `notifier` hears when there is.
    pub fn poll(&self, notifier: PollNotifier) -> bool {
        self.readers.lock().poller = Some(notifier);
        self.feed.unread_bytes() > 0
    }

    fn deliver(&self) {
        let mut readers = self.readers.lock();
        while self.feed.unread_bytes() > 0 {
            let Some((request, size, reply)) = readers.parked.pop_front() else {
                // Kept, since edge-triggered epoll does not poll again before it waits.
                _ = readers.poller.clone().map(PollNotifier::notify);
                return;
            };
            self.waiting.0.lock().remove(&request);
            reply.data(&self.feed.take(size));
        }
    }
}

impl Waiting {
    /// False if the request is not parked.
    pub fn interrupt(&self, request: u64) -> bool {
        let Some(stream) = self.0.lock().remove(&request).and_then(|stream| stream.upgrade()) else { return false };
        let mut readers = stream.readers.lock();
        let index = readers.parked.iter().position(|parked| parked.0 == request);
        if let Some((_, _, reply)) = index.and_then(|index| readers.parked.remove(index)) {
            reply.error(Errno::EINTR);
        }
        true
    }
}
