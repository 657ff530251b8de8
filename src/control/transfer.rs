//! Transfers between a file and registered memory, on the host or on a GPU.

use std::sync::Arc;

use futures::{StreamExt, stream};
use rustix::thread::CapabilitySet;

use super::buffers::{Memory, Registered};
use super::command::{Target, Transfer};
use super::execute::{Started, later};
use super::reply::Fields;
use super::{Control, Session};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Error, Result};
use crate::base::ranges::{Ranges, Span, cut, length};
use crate::base::size::MIB;
use crate::engine::{PAGE, Segment};
use crate::gpu::{Direction, Extent, Import, Route, STAGING_SIZE};
use crate::volume::{Handle, Loan, Moved, OpenMode, Pacing, READ};

const ZERO_COPY: &str = "zero-copy";
const CACHE: &str = "cache";
/// One request to a GPU worker, which must finish within its time-out.
const CUFILE_BATCH: u64 = 256 * MIB;
const BOUNCES_IN_FLIGHT: usize = 4;

pub fn route_names() -> impl Iterator<Item = &'static str> {
    [ZERO_COPY, CACHE].into_iter().chain(Route::ALL.map(Route::name))
}

/// The bytes that went by each route.
type Tally = Vec<(&'static str, u64)>;

impl Session {
    pub(super) fn start_transfer(&self, caller: &Credentials, transfer: Transfer) -> Result<Started> {
        let Transfer { is_write, target, buffer: number, at, offset, length, pacing } = transfer;
        let (control, buffer) = (self.control.clone(), self.buffers.lock().get(number)?);
        let size = buffer.size();
        let len = length.unwrap_or(size.saturating_sub(at));
        if at + len > size {
            return Err(Error::invalid(format!("{len} bytes at {at} do not fit buffer {number}, which has {size}")));
        }
        let (volume, mode) =
            (&control.volume, OpenMode { writes: is_write, client: self.client, ..OpenMode::default() });
        let opened = match &target {
            Target::Descriptor(number) => control
                .open(mode, || control.behind(caller, *number, |file| if is_write { file.writes } else { file.reads })),
            Target::Path(path) => control.open(OpenMode { reads: !is_write, ..mode }, || {
                let inside = control.inside(caller, path)?;
                if is_write { volume.find_or_create(caller, inside) } else { volume.find(caller, inside, READ) }
            }),
        };
        let handle = opened.context(|| target.describe())?;
        if is_write {
            volume.drop_set_id(handle.entry(), || caller.is_capable(CapabilitySet::FSETID))?;
        }
        let turn = handle.take_turn(offset..offset + len, is_write);
        let using = buffer.in_use.claim(0..1, false);
        later(async move {
            let (_turn, _using) = (turn.granted().await, using);
            let moved = control.transfer(&handle, buffer, at, offset..offset + len, is_write, pacing).await;
            moved.context(|| format!("cannot {} {}", if is_write { "write" } else { "read" }, target.describe()))
        })
    }
}

impl Control {
    async fn transfer(
        &self,
        handle: &Arc<Handle>,
        buffer: Arc<Registered>,
        at: u64,
        span: Span,
        is_write: bool,
        pacing: Pacing,
    ) -> Result<Fields> {
        let turns = if matches!(buffer.memory, Memory::Host(_)) { &self.host_turns } else { &self.gpu_turns };
        let _turn = turns.acquire().await;
        let loan = handle.lend(span.start, length(&span), is_write).await?;
        let (bytes, mut tally) = (length(&loan.span), Tally::new());
        let outcome = match &buffer.memory {
            Memory::Host(memory) => {
                let moved = loan.move_host(memory, at as usize, &loan.span, pacing).await;
                moved.inspect(|moved| tally = vec![(CACHE, moved.through_cache), (ZERO_COPY, moved.direct)])
            }
            Memory::Gpu(import) => GpuMove { loan: &loan, import, at, is_write }.run(&mut tally).await,
        };
        let moved = loan.finish(outcome).await?;
        let mut totals = self.route_bytes.lock();
        tally.iter().for_each(|(route, bytes)| *totals.entry(route).or_default() += bytes);
        let route = tally.iter().max_by_key(|(_, bytes)| bytes).map_or(CACHE, |(route, _)| route);
        Ok(Fields::default().with("bytes", bytes).with("route", route).with("cached", moved.through_cache))
    }
}

struct GpuMove<'a> {
    loan: &'a Loan,
    import: &'a Import,
    /// Where the loan's first byte lies in the GPU allocation.
    at: u64,
    is_write: bool,
}

impl GpuMove<'_> {
    fn direction(&self) -> Direction {
        if self.is_write { Direction::FromGpu } else { Direction::ToGpu }
    }

    fn gpu_offset(&self, file_offset: u64) -> u64 {
        self.at + (file_offset - self.loan.span.start)
    }

    /// cuFile takes the whole pages if it can, and host memory carries the rest.
    async fn run(&self, tally: &mut Tally) -> Result<Moved> {
        let (mut done, mut moved, mut route) = (Ranges::default(), Moved::default(), None);
        let pages = if self.import.uses_cufile() { self.loan.external_pages() } else { 0..0 };
        for batch in cut(&pages, CUFILE_BATCH) {
            let extent = |segment: Segment| Extent {
                file: segment.file,
                file_offset: segment.offset,
                gpu_offset: self.gpu_offset(batch.start) + segment.at as u64,
                len: segment.len as u64,
            };
            let mover = |segments: Vec<Segment>| {
                self.import.transfer_file(self.direction(), segments.into_iter().map(extent).collect())
            };
            let Some(taken) = self.loan.move_external(&batch, mover).await? else { break };
            moved += Moved { direct: length(&batch), through_cache: 0, waited_for_drive: true };
            route = Some(taken);
            done.insert(batch);
        }
        tally.extend(route.map(|route| (route.name(), done.total())));
        tally.push((Route::Bounce.name(), length(&self.loan.span) - done.total()));
        let rest: Vec<Span> = done.gaps(&self.loan.span).iter().flat_map(|gap| cut(gap, STAGING_SIZE as u64)).collect();
        let bounces = stream::iter(rest).map(|chunk| self.bounce(chunk)).buffer_unordered(BOUNCES_IN_FLIGHT);
        for part in bounces.collect::<Vec<_>>().await {
            moved += part?;
        }
        Ok(moved)
    }

    async fn bounce(&self, chunk: Span) -> Result<Moved> {
        let staging = self.import.staging().await?;
        // The same offset within a page as in the file, so that whole pages need no copy on the host.
        let skip = (chunk.start % PAGE) as usize;
        let copy = || {
            self.import.copy(self.direction(), &staging, skip, self.gpu_offset(chunk.start), length(&chunk) as usize)
        };
        if self.is_write {
            copy().await?;
        }
        let moved = self.loan.move_host(&staging.memory, staging.at + skip, &chunk, Pacing::default()).await?;
        if !self.is_write {
            copy().await?;
        }
        Ok(moved)
    }
}
