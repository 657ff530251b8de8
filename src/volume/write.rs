//! Writes through the cache.

use std::sync::Arc;

use super::Handle;
use super::access::{Direction, Origin};
use super::truncation::checked_span;
use crate::base::blocking_limit::BlockingLimit;
use crate::base::error::{Error, Result};
use crate::base::range_lock::{Claim, LockMode};
use crate::base::ranges::{EVERYTHING, Span, widen};
use crate::base::size::MIB;
use crate::base::task;
use crate::cache::{Room, Supply};
use crate::engine::PAGE;
use crate::store::Writer;

const MOST_PARKED_BYTES: u64 = 64 * MIB;

/// Where the bytes of a write come from.
#[derive(Clone, Copy, PartialEq)]
pub enum Source {
    /// Straight from the client's memory.
    Client,
    /// A client's call, whose bytes the kernel has also put in its page cache.
    PageCache,
    /// Pages that were changed through a mapping, at some time past.
    Mapping,
}

#[derive(Clone, Copy)]
pub struct WriteRequest {
    pub offset: u64,
    pub source: Source,
    /// As for `O_SYNC`.
    pub syncs: bool,
}

/// A write that has its place in the file's queue.
pub struct QueuedWrite {
    handle: Arc<Handle>,
    request: WriteRequest,
    span: Span,
    claim: Claim,
}

impl Handle {
    pub fn queue_write(self: &Arc<Self>, request: WriteRequest, len: u64) -> Result<QueuedWrite> {
        let span = checked_span(request.offset, len)?;
        if request.source == Source::PageCache {
            self.kernel_pages.add(&span);
        }
        if request.source != Source::Mapping {
            self.descriptors.note_write();
        }
        let claim = self.file.ranges.claim(widen(&span, PAGE), LockMode::PlainWrite);
        Ok(QueuedWrite { handle: self.clone(), request, span, claim })
    }

    pub(super) async fn prepare_write(&self, span: &Span, writer: Option<Writer>) -> Result<()> {
        self.volume.lifecycle.check_writable()?;
        task::leave_io_thread().await;
        self.volume.space.with_room_in(&self.file, span, || self.file.stored.prepare_write(span, writer))
    }

    /// The store must have prepared the write, and the caller holds its range.
    async fn copy_in(&self, span: &Span, data: &[u8], source: Source) -> Result<()> {
        let write = |part: Span| async move {
            let supply = Supply::Bytes(&data[(part.start - span.start) as usize..]);
            self.volume.cache.write(&self.file, &part, self.requester(), Room::WaitForIt, supply).await.map(drop)
        };
        match source {
            Source::Client => self.kernel_pages.note_outdated(span),
            Source::PageCache => self.kernel_pages.note_current(span),
            Source::Mapping => {
                for part in self.kernel_pages.current_parts(span) {
                    write(part).await?;
                }
                return Ok(());
            }
        }
        write(span.clone()).await
    }
}

impl QueuedWrite {
    /// `data` has the length that was queued. This blocks while it needs `data`, which may be before or after
    /// `reply` is called. The caller is one of `threads`.
    pub fn run(self, data: &[u8], threads: &BlockingLimit, reply: impl FnOnce(Result<()>) + Send + 'static) {
        let (volume, len, turn) = (self.handle.volume.clone(), data.len() as u64, threads.turn());
        // Park the write, since its range may be leased for long or a drive be stuck, and this thread has other
        // requests to serve.
        if (turn.is_none() || !self.claim.is_granted()) && volume.parked_bytes.get() < MOST_PARKED_BYTES {
            let copy = data.to_vec();
            volume.parked_bytes.add(len);
            let parked = async move {
                self.store_and_reply(&copy, reply).await;
                volume.parked_bytes.subtract(len);
            };
            if turn.is_some() { task::start(parked) } else { task::in_background(|| task::spawn(parked)) }
        } else {
            task::block_on(self.store_and_reply(data, reply));
        }
    }

    async fn store_and_reply(self, data: &[u8], reply: impl FnOnce(Result<()>) + Send + 'static) {
        let (handle, request, span) = (self.handle.clone(), self.request, self.span.clone());
        // A read that fills the page cache after this check is queued behind the write.
        let must_invalidate = request.source == Source::Client && handle.kernel_pages.may_hold(&span);
        let mut reply = Some(reply);
        let acknowledge = || {
            if let Some(reply) = reply.take_if(|_| !must_invalidate && !request.syncs) {
                reply(Ok(()));
            }
        };
        let stored = self.store(data, acknowledge).await;
        let Some(reply) = reply else { return };
        // In a task of its own, since the kernel may need the caller's thread to write pages back.
        task::spawn(async move {
            if must_invalidate {
                handle.drop_kernel_pages(&span).await;
            }
            reply(if stored.is_ok() && request.syncs { handle.sync().await } else { stored });
        });
    }

    /// Where nothing can refuse the write any more, `acknowledge` is called before the copy, so that a
    /// blocking client prepares its next write meanwhile.
    async fn store(self, data: &[u8], acknowledge: impl FnOnce()) -> Result<()> {
        let Self { handle, request: WriteRequest { source, .. }, span, mut claim } = self;
        if span.is_empty() {
            return Ok(());
        }
        let (stored, pages, size_before) = (&handle.file.stored, widen(&span, PAGE), handle.size());
        let lose = async |error: &Error| {
            task::leave_io_thread().await;
            stored.lose(&span.clone().into(), error);
        };
        let must_read = [pages.start..span.start, span.end..pages.end].iter().any(|edge| stored.may_hold_data(edge));
        // A file with lost data is never acknowledged early: an open right after the reply must find the loss cleared.
        let is_early = !must_read && !stored.has_lost_any(&EVERYTHING) && claim.follows_only_writes();
        // Mapped bytes were accepted when they were stored, and the kernel does not offer them twice.
        let is_mapped = source == Source::Mapping;
        if !is_early {
            claim = claim.granted().await;
        }
        let writer = Writer { id: handle.id, only_appends: handle.mode.appends() && !is_mapped };
        if let Err(error) = handle.prepare_write(&span, Some(writer)).await {
            if is_mapped {
                let _claim = claim.granted().await;
                lose(&error.clone().while_doing("a mapped write was refused")).await;
            }
            return Err(error);
        }
        // One zero byte past the end is an old way to size a file, which `numpy.memmap` uses.
        if data != [0] && !is_mapped {
            handle.distrust_gap_before(span.start);
        }
        if is_early {
            stored.extend_for_write(&span);
            acknowledge();
        }
        let _claim = claim.granted().await;
        let _access = handle.begin_access(&span, size_before, Direction::Write, Origin::Mount);
        let copied = handle.copy_in(&span, data, source).await;
        if let Err(error) = &copied
            && (is_early || is_mapped)
        {
            lose(error).await;
        }
        copied
    }
}
