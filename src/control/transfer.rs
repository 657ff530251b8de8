//! Transfers between a file and registered memory, on the host or on a GPU.

use std::sync::Arc;

use rustix::thread::CapabilitySet;

use super::Session;
use super::buffers::{Registered, RegisteredMemory};
use super::command::{Target, Transfer};
use super::reply::{Fields, Started, later};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Error, Result};
use crate::base::ranges::{Span, length};
use crate::gpu::{CopyDirection, GpuRoute, GpuTransfer};
use crate::volume::{Chunking, Direction, Handle, OpenMode, READ};

const ZERO_COPY: &str = "zero-copy";
const CACHE: &str = "cache";

pub fn route_names() -> impl Iterator<Item = &'static str> {
    [ZERO_COPY, CACHE].into_iter().chain(GpuRoute::ALL.map(GpuRoute::name))
}

impl Session {
    pub(super) fn start_transfer(self: &Arc<Self>, caller: &Credentials, transfer: Transfer) -> Result<Started> {
        let is_write = transfer.direction.is_write();
        let Transfer { direction, target, buffer: number, at, offset, length, chunking } = transfer;
        let (control, (buffer, using)) = (&self.control, self.buffers.lock().get(number)?);
        let size = buffer.size();
        let len = length.unwrap_or(size.saturating_sub(at));
        if at + len > size {
            return Err(Error::invalid(format!("{len} bytes at {at} do not fit buffer {number}, which has {size}")));
        }
        // Before a file is made for it.
        buffer.check_reaches(at + len)?;
        let (volume, mode) =
            (&control.volume, OpenMode { writes: is_write, client: self.client, ..OpenMode::default() });
        let opened = match &target {
            Target::Open(open) => control.open(mode, || {
                control.file_behind(caller, *open, |file| if is_write { file.writes } else { file.reads })
            }),
            Target::Path(path) => control.open(OpenMode { reads: !is_write, ..mode }, || {
                let located = self.locate(caller, path)?;
                let inside = located.rooted();
                if is_write { volume.find_or_create(caller, inside) } else { volume.find(caller, inside, READ) }
            }),
        };
        let handle = opened.context(|| target.describe())?;
        if is_write {
            volume.drop_set_id_unless(handle.entry(), || caller.is_capable(CapabilitySet::FSETID))?;
        }
        let order = handle.queue_command(offset..offset + len, direction.lock_mode());
        let session = self.clone();
        later(async move {
            let (_order, _using) = (order.granted().await, using);
            let moved = session.transfer(&handle, buffer, at, offset..offset + len, direction, chunking).await;
            moved.context(|| format!("cannot {} {}", direction.name(), target.describe()))
        })
    }

    async fn transfer(
        &self,
        handle: &Arc<Handle>,
        buffer: Arc<Registered>,
        at: u64,
        span: Span,
        direction: Direction,
        chunking: Chunking,
    ) -> Result<Fields> {
        // A write that fails part way loses its range.
        buffer.check_reaches(at + length(&span))?;
        let lease = handle.lease(span.start, length(&span), direction, self.turns.clone()).await?;
        let (bytes, mut tally) = (length(&lease.span), Vec::new());
        let outcome = match &buffer.memory {
            RegisteredMemory::Host(memory) => lease.move_host(memory, at as usize, &lease.span, chunking).await,
            RegisteredMemory::Gpu(import) => {
                let direction = if direction.is_write() { CopyDirection::FromGpu } else { CopyDirection::ToGpu };
                let routes = GpuTransfer { file: &lease, import, at, direction }.run().await;
                routes.map(|routes| tally.extend(routes.into_iter().map(|(route, bytes)| (route.name(), bytes))))
            }
        };
        let moved = lease.finish(outcome).await?;
        if tally.is_empty() {
            tally = vec![(CACHE, moved.through_cache), (ZERO_COPY, moved.direct)];
        }
        let mut totals = self.control.route_bytes.lock();
        tally.iter().for_each(|(route, bytes)| *totals.entry(route).or_default() += bytes);
        let route = tally.iter().max_by_key(|(_, bytes)| bytes).map_or(CACHE, |(route, _)| route);
        Ok(Fields::default().with("bytes", bytes).with("route", route).with("cached", moved.through_cache))
    }
}
