//! Checks a command against its caller's rights, and starts it.

use std::path::PathBuf;
use std::sync::Arc;

use futures::FutureExt;
use rustix::thread::CapabilitySet;

use super::batch::LONGEST_BATCH;
use super::buffers::MOST_BUFFERS;
use super::command::{Command, GivenPath, OpenTarget, PROTOCOL_VERSION, Target};
use super::lines::LONGEST_LINE;
use super::reply::{Fields, Started, later};
use super::session::MOST_TICKETS;
use super::view::PathInView;
use super::{Control, Session, caller, plan};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::range_lock::LockMode;
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::text::quoted;
use crate::store::Entry;
use crate::volume::{AccessMode, Handle, Hint, OpenMode, READ, WRITE, hint_tree, permit, permit_hint};

const MOST_ATTEMPTS: usize = 100;

impl Control {
    /// Opens what `find` finds. Tries again if that file is deleted before it is open, since its name may lead to
    /// another file by then.
    pub(super) fn open(&self, mode: OpenMode, find: impl Fn() -> Result<Arc<Entry>>) -> Result<Arc<Handle>> {
        let mut attempts = std::iter::repeat_with(|| Handle::open(&self.volume, &find()?, mode)).take(MOST_ATTEMPTS);
        let is_stale = |opened: &Result<_>| opened.as_ref().is_err_and(|error| error.errno == Errno::STALE);
        attempts.find(|opened| !is_stale(opened)).unwrap_or(Err(Errno::STALE.into()))
    }

    /// The file behind one of the caller's descriptors, whose access mode must pass `suffices`.
    pub(super) fn file_behind(
        &self,
        caller: &Credentials,
        open: OpenTarget,
        suffices: impl Fn(&caller::OpenFile) -> bool,
    ) -> Result<Arc<Entry>> {
        let mut file = match open {
            OpenTarget::Descriptor(number) => caller::open_file(&caller.caller, number, self.device())?,
            OpenTarget::Handle(name) => self.file_handles.find(name)?,
        };
        let entry = self.volume.nodes.entry(file.id);
        let entry = entry.map_err(|_| Error::invalid(format!("{open} is not an ordinary file")))?;
        if !file.is_verified {
            // As the kernel would judge reopening it through /proc.
            file.reads &= permit(caller, &entry, READ).is_ok();
            file.writes &= permit(caller, &entry, WRITE).is_ok();
        }
        if !suffices(&file) {
            return Err(Error::new(Errno::BADF, format!("{open} is not open for that kind of access")));
        }
        Ok(entry)
    }
}

impl Session {
    pub(super) fn locate<'a>(&'a self, caller: &Credentials, given: &'a GivenPath) -> Result<PathInView<'a>> {
        self.view.locate(&self.control, caller, given)
    }

    pub(super) fn start(self: &Arc<Self>, caller: &Credentials, command: Command) -> Result<Started> {
        let (control, volume, fields) = (&self.control, &self.control.volume, Fields::default());
        let done = match command {
            Command::Hello { mountpoint } => {
                _ = mountpoint.map(|path| self.view.declared_path.set(path));
                fields
                    .with("version", PROTOCOL_VERSION)
                    .with("alignment", volume.store.set.alignment())
                    .with("max-line", LONGEST_LINE)
                    .with("max-tickets", MOST_TICKETS)
                    .with("max-buffers", MOST_BUFFERS)
                    .with("max-registered", control.registered_bytes.limit)
                    .with("volume", volume.store.set.id())
                    .with("scratch", u8::from(volume.store.set.is_scratch()))
                    .with("max-batch", LONGEST_BATCH)
            }
            Command::Register { descriptor } => self.register_host(caller::open_memory(&caller.caller, descriptor)?)?,
            Command::RegisterSocket { name, token } => return self.register_from_socket(name, token),
            Command::RegisterGpu { device, handle } => return self.register_gpu(device, handle),
            Command::Unregister { buffer } => {
                let buffer = self.buffers.lock().remove(buffer)?;
                return later(buffer.release().map(|()| Ok(fields)));
            }
            Command::GpuInfo { device } => {
                let session = self.clone();
                return later(async move {
                    let properties = session.control.gpus.properties(&session.gpu_workers, device).await?;
                    let text = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
                    let pairs = properties.as_object().into_iter().flatten();
                    Ok(pairs.fold(fields, |fields, (key, value)| fields.with(&key.replace('_', "-"), text(value))))
                });
            }
            Command::GpuRoute { device, preference } => {
                let session = self.clone();
                return later(async move {
                    let advice = session.control.gpus.advise(&session.gpu_workers, device, preference).await;
                    Ok(fields.with("route", advice.route).with("reason", advice.reason))
                });
            }
            Command::Transfer(transfer) => return self.start_transfer(caller, transfer),
            Command::Batch | Command::End => return Err(Error::invalid("`end` has no `batch` before it")),
            Command::Expendable { path, limit } => return self.make_expendable(caller, &path, limit),
            Command::ListExpendable => self.list_expendable(),
            Command::Unexpendable(path) => self.lift_expendable(caller, &path)?,
            Command::Hint { hint, target, span } => return self.start_hint(caller, hint, &target, span),
            Command::Step(number) => fields.with("step", volume.observer.mark_step(self.client, number)),
            Command::Stage(name) => {
                volume.observer.mark_stage(self.client, name);
                fields
            }
            Command::Label { path, label } => {
                let canonical = self
                    .locate(caller, &path)
                    .and_then(|inside| volume.names.canonical(caller, inside.rooted(), WRITE));
                volume
                    .observer
                    .labels
                    .set(self.uid, canonical.context(|| quoted(&path.path))?, label)
                    .map(|()| fields)?
            }
            Command::Plan(path) => {
                let mode = OpenMode::of(AccessMode::Read);
                let opened =
                    control.open(mode, || volume.names.find(caller, self.locate(caller, &path)?.rooted(), READ));
                let handle = opened.and_then(plan::check_size).context(|| quoted(&path.path))?;
                self.view.mounts(control, &caller.caller);
                let loading = plan::load(self.clone(), caller.captured(), handle);
                return later(async move { loading.await.context(|| format!("plan {}", quoted(&path.path))) });
            }
            Command::Sync => {
                let (volume, is_privileged) = (volume.clone(), is_administrator(caller));
                // Anyone may sync, as with sync(1), but the cause of a failure names someone's file.
                let discreet = move |error: Error| if is_privileged { error } else { error.errno.into() };
                return later(async move { volume.durability.sync_all().await.map(|()| fields).map_err(discreet) });
            }
            Command::Fallback(fallback) => {
                control.fallbacks.note(fallback, &volume.notices);
                fields
            }
            Command::Join => {
                let job = control.job.get().ok_or_else(|| Error::invalid("`spillfs run` did not make this mount"))?;
                if self.uid != rustix::process::geteuid().as_raw() {
                    return Err(Error::new(Errno::PERM, "the job is another user's"));
                }
                *self.membership.lock() = Some(job.join()?);
                fields.with("job", &job.identity.id).with("flags", &job.identity.flags)
            }
            Command::Leave => {
                let remaining = self.membership.lock().take().and_then(|mut membership| membership.leave());
                fields.with("remaining", remaining.ok_or_else(|| Error::invalid("this session has not joined"))?)
            }
            Command::Unplan => {
                volume.prefetcher.clear_plans(Some(self.uid).filter(|_| !caller.is_capable(CapabilitySet::SYS_ADMIN)));
                fields
            }
        };
        Ok(Started::Done(done))
    }

    fn start_hint(&self, caller: &Credentials, hint: Hint, target: &Target, span: Span) -> Result<Started> {
        let (control, volume) = (&self.control, &self.control.volume);
        let name = target.describe();
        let find = || match target {
            Target::Open(open) => {
                control.file_behind(caller, *open, |file| file.reads || (file.writes && !hint.loads()))
            }
            Target::Path(path) => {
                let entry = volume.names.find(caller, self.locate(caller, path)?.rooted(), 0)?;
                permit_hint(caller, &entry, hint).map(|()| entry)
            }
        };
        let handle = match control.open(OpenMode::default(), find) {
            Err(error) if error.errno == Errno::ISDIR => {
                return find()
                    .and_then(|directory| self.start_tree_hint(caller, hint, (directory, target.path()), &span))
                    .context(|| name);
            }
            opened => opened.context(|| &name)?,
        };
        handle.check_hint(hint, &span)?;
        // Hints on one range keep their order among themselves, too.
        let order = handle
            .queue_command(span.clone(), if hint == Hint::Prefetch { LockMode::Shared } else { LockMode::Exclusive });
        let order_in_session = self.queue_file_command();
        later(async move {
            let _order = (order_in_session.granted().await, order.granted().await);
            Ok(Fields::default().with("files", 1).with("bytes", handle.hint(hint, &span).await.context(|| name)?))
        })
    }

    fn start_tree_hint(
        &self,
        caller: &Credentials,
        hint: Hint,
        directory: (Arc<Entry>, PathBuf),
        span: &Span,
    ) -> Result<Started> {
        if *span != EVERYTHING {
            return Err(Error::invalid("a directory takes no offset= or length="));
        }
        let control = self.control.clone();
        permit_hint(caller, &directory.0, hint)?;
        let covering = hint_tree(control.volume.clone(), caller.captured(), directory, hint);
        let order = self.queue_directory_command();
        later(async move {
            let _order = order.granted().await;
            let _permit = control.bulk_permits.acquire().await;
            let covered = covering.await?;
            Ok(Fields::default()
                .with("files", covered.files)
                .with("bytes", covered.bytes)
                .with("skipped", covered.skipped))
        })
    }
}

/// Whether the caller may be told any file's name, because it can read them all anyway, in the mount or in the stores.
fn is_administrator(caller: &Credentials) -> bool {
    let daemon = rustix::process::geteuid();
    (caller.caller.uid == daemon.as_raw() && !daemon.is_root())
        || caller.is_capable(CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH)
}
