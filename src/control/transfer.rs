//! Transfers between a file and registered memory, on the host or on a GPU.

use std::sync::Arc;

use rustix::thread::CapabilitySet;

use super::Session;
use super::buffers::RegisteredMemory;
use super::checked_transfer::CheckedTransfer;
use super::command::{Target, Transfer};
use super::reply::{Fields, Started, later};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::ranges::length;
use crate::gpu::{CopyDirection, GpuRoute, GpuTransfer};
use crate::volume::{AccessMode, Draft, Handle, OpenMode, READ};

const ZERO_COPY: &str = "zero-copy";
const CACHE: &str = "cache";

pub fn route_names() -> impl Iterator<Item = &'static str> {
    [ZERO_COPY, CACHE].into_iter().chain(GpuRoute::ALL.map(GpuRoute::name))
}

pub struct Transferred {
    pub bytes: u64,
    route: &'static str,
    cached: u64,
}

impl Session {
    pub(super) fn start_transfer(self: &Arc<Self>, caller: &Credentials, transfer: Transfer) -> Result<Started> {
        let moving = self.open_transfer(caller, CheckedTransfer::new(transfer, &self.buffers)?)?;
        later(async move {
            let Transferred { bytes, route, cached } = moving.await?;
            Ok(Fields::default().with("bytes", bytes).with("route", route).with("cached", cached))
        })
    }

    /// Opens the file and takes a place among its commands. The future that it returns moves the bytes.
    pub(super) fn open_transfer(
        self: &Arc<Self>,
        caller: &Credentials,
        checked: CheckedTransfer,
    ) -> Result<impl Future<Output = Result<Transferred>> + Send + use<>> {
        let (handle, draft) = self.open_target(caller, &checked).context(|| checked.transfer.target.describe())?;
        let (session, direction) = (self.clone(), checked.transfer.direction);
        let order = handle.queue_command(checked.span(), direction.lock_mode());
        // It is not awaited, so that the prefetch of a directory delays no transfer.
        let order_in_session = self.queue_file_command();
        Ok(async move {
            let _order = (order_in_session, order.granted().await);
            let outcome = match (session.transfer(&handle, &checked).await, draft) {
                (Ok(moved), Some(draft)) => draft.publish().await.map(|()| moved),
                (Err(error), _) if !direction.is_write() && handle.discard_if_damaged(&error).await => {
                    Err(Error::new(Errno::NOENT, "it was expendable and damaged, and has been deleted"))
                }
                (outcome, _) => outcome,
            };
            outcome.context(|| format!("cannot {} {}", direction.name(), checked.transfer.target.describe()))
        })
    }

    fn open_target(&self, caller: &Credentials, checked: &CheckedTransfer) -> Result<(Arc<Handle>, Option<Draft>)> {
        let (control, transfer) = (&self.control, &checked.transfer);
        let (volume, is_write) = (&control.volume, transfer.direction.is_write());
        let mode = OpenMode {
            access: if is_write { AccessMode::Write } else { AccessMode::None },
            client: self.client,
            ..OpenMode::default()
        };
        let handle = match &transfer.target {
            Target::Path(path) if transfer.publishes => {
                let draft = Draft::new(volume, caller, self.locate(caller, path)?.rooted(), checked.len, self.client)?;
                return Ok((draft.handle.clone(), Some(draft)));
            }
            Target::Open(open) => control.open(mode, || {
                control.file_behind(caller, *open, |file| if is_write { file.writes } else { file.reads })
            }),
            Target::Path(path) => {
                control.open(if is_write { mode } else { OpenMode { access: AccessMode::Read, ..mode } }, || {
                    let located = self.locate(caller, path)?;
                    let inside = located.rooted();
                    if is_write {
                        volume.names.find_or_create(caller, inside)
                    } else {
                        volume.names.find(caller, inside, READ)
                    }
                })
            }
        }?;
        if is_write {
            volume.attributes.drop_set_id_unless(handle.entry(), || caller.is_capable(CapabilitySet::FSETID))?;
        }
        Ok((handle, None))
    }

    async fn transfer(&self, handle: &Arc<Handle>, checked: &CheckedTransfer) -> Result<Transferred> {
        let Transfer { at, direction, chunking, .. } = checked.transfer;
        let (buffer, span) = (&checked.buffer, checked.span());
        // Check the buffer again before starting, since a write that fails part way loses its range.
        buffer.check_reaches(at + length(&span))?;
        let lease = handle.lease(span.start, length(&span), direction, self.turns.clone()).await?;
        let (bytes, mut tally) = (length(&lease.span), Vec::new());
        let outcome = match &buffer.memory {
            RegisteredMemory::Host(memory) => lease.move_host(memory, at as usize, &lease.span, chunking).await,
            RegisteredMemory::Gpu(import) => {
                let direction = if direction.is_write() { CopyDirection::FromGpu } else { CopyDirection::ToGpu };
                let routes = Box::pin(GpuTransfer { file: &lease, import, at, direction }.run()).await;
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
        Ok(Transferred { bytes, route, cached: moved.through_cache })
    }
}
