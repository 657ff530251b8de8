//! Checks a command against its caller's rights, and starts it.

use std::path::Path;
use std::sync::Arc;

use futures::FutureExt;
use rustix::thread::CapabilitySet;

use super::buffers::{MOST_BUFFERS, Registered, RegisteredMemory};
use super::command::{Command, GivenPath, PROTOCOL_VERSION, Target};
use super::lines::LONGEST_LINE;
use super::reply::{Fields, Started, later};
use super::session::MOST_TICKETS;
use super::{Control, Session, caller, plan};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Errno, Error, Result, if_exists};
use crate::base::quota::Share;
use crate::base::range_lock::LockMode;
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::text::quoted;
use crate::store::Entry;
use crate::volume::{Handle, Hint, OpenMode, READ, Resolved, WRITE};

const MOST_ATTEMPTS: usize = 100;

impl Control {
    /// An absolute path is taken if it lies under the mountpoint, and a doubtful one if it exists.
    pub(super) fn relative_path<'a>(&self, caller: &Credentials, given: &'a GivenPath) -> Result<&'a Path> {
        let path = given.path.strip_prefix(&self.mountpoint).unwrap_or(&given.path);
        let Some(typo) = &given.typo else { return Ok(path) };
        match if_exists(self.volume.resolve(caller, path))? {
            Some(Resolved::Found(_)) => Ok(path),
            _ => Err(Error::invalid(format!("there is no such file, and {typo} (or put the path in double quotes)"))),
        }
    }

    /// Opens what `find` finds. If that is deleted in between, its name has another file by then, or none.
    pub(super) fn open(&self, mode: OpenMode, find: impl Fn() -> Result<Arc<Entry>>) -> Result<Arc<Handle>> {
        let mut attempts = std::iter::repeat_with(|| self.volume.open_file(&find()?, mode)).take(MOST_ATTEMPTS);
        let is_stale = |opened: &Result<_>| opened.as_ref().is_err_and(|error| error.errno == Errno::STALE);
        attempts.find(|opened| !is_stale(opened)).unwrap_or(Err(Errno::STALE.into()))
    }

    /// The file behind one of the caller's descriptors, whose access mode must pass `suffices`.
    pub(super) fn file_behind(
        &self,
        caller: &Credentials,
        number: u32,
        suffices: impl Fn(&caller::OpenFile) -> bool,
    ) -> Result<Arc<Entry>> {
        let mut file = caller::open_file(&caller.caller, number, self.device.get().copied())?;
        let entry = self.volume.entry(file.id);
        let entry = entry.map_err(|_| Error::invalid(format!("descriptor {number} is not an ordinary file")))?;
        if !file.is_verified {
            // As the kernel would judge reopening it through /proc.
            file.reads &= self.volume.permit(caller, &entry, READ).is_ok();
            file.writes &= self.volume.permit(caller, &entry, WRITE).is_ok();
        }
        if !suffices(&file) {
            return Err(Error::new(Errno::BADF, format!("descriptor {number} is not open for that kind of access")));
        }
        Ok(entry)
    }
}

impl Session {
    pub(super) fn start(self: &Arc<Self>, caller: &Credentials, command: Command) -> Result<Started> {
        let (control, volume, fields) = (&self.control, &self.control.volume, Fields::default());
        let done = match command {
            Command::Hello => fields
                .with("version", PROTOCOL_VERSION)
                .with("alignment", volume.store.set.alignment())
                .with("max-line", LONGEST_LINE)
                .with("max-tickets", MOST_TICKETS)
                .with("max-buffers", MOST_BUFFERS)
                .with("max-registered", control.registered_bytes.limit),
            Command::Register { descriptor } => {
                let memory = caller::map_memory(&caller.caller, descriptor)?;
                let shares = vec![
                    control.buffers.take(self.uid, 1)?,
                    control.registered_bytes.take(self.uid, memory.len() as u64)?,
                ];
                self.register(RegisteredMemory::Host(Arc::new(memory)), shares)?
            }
            Command::RegisterGpu { device, handle } => {
                let (session, shares) = (self.clone(), vec![control.buffers.take(self.uid, 1)?]);
                return later(async move {
                    let import = session.control.gpus.import(device, handle).await?;
                    session.register(RegisteredMemory::Gpu(import), shares)
                });
            }
            Command::Unregister { buffer } => {
                let buffer = self.buffers.lock().remove(buffer)?;
                return later(buffer.release().map(|()| Ok(fields)));
            }
            Command::GpuInfo { device } => {
                let control = control.clone();
                return later(async move {
                    let properties = control.gpus.properties(device).await?;
                    let text = |value: &serde_json::Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
                    let pairs = properties.as_object().into_iter().flatten();
                    Ok(pairs.fold(fields, |fields, (key, value)| fields.with(&key.replace('_', "-"), text(value))))
                });
            }
            Command::Transfer(transfer) => return self.start_transfer(caller, transfer),
            Command::Hint { hint, target, span } => return self.start_hint(caller, hint, &target, span),
            Command::Step(number) => fields.with("step", volume.mark_step(self.client, number)),
            Command::Stage(name) => {
                volume.mark_stage(self.client, name);
                fields
            }
            Command::Label { path, label } => {
                let canonical =
                    control.relative_path(caller, &path).and_then(|inside| volume.canonical(caller, inside, WRITE));
                volume.labels.set(self.uid, canonical.context(|| quoted(&path.path))?, label).map(|()| fields)?
            }
            Command::Plan(path) => {
                let mode = OpenMode { reads: true, ..OpenMode::default() };
                let opened = control.open(mode, || volume.find(caller, control.relative_path(caller, &path)?, READ));
                let handle = opened.and_then(plan::check_size).context(|| quoted(&path.path))?;
                let loading = plan::load(control.clone(), caller.captured(), handle);
                return later(async move { loading.await.context(|| format!("plan {}", quoted(&path.path))) });
            }
            Command::Sync => {
                let (volume, is_privileged) = (volume.clone(), is_administrator(caller));
                // Anyone may sync, as with sync(1), but the cause of a failure names someone's file.
                let discreet = move |error: Error| if is_privileged { error } else { error.errno.into() };
                return later(async move { volume.sync_all().await.map(|()| fields).map_err(discreet) });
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
                volume.clear_plans(Some(self.uid).filter(|_| !caller.is_capable(CapabilitySet::SYS_ADMIN)));
                fields
            }
        };
        Ok(Started::Done(done))
    }

    fn register(&self, memory: RegisteredMemory, shares: Vec<Share>) -> Result<Fields> {
        let buffer = Registered::new(memory, shares, self.control.connection.hold()?);
        let size = buffer.size();
        Ok(Fields::default().with("buffer", self.buffers.lock().add(buffer)?).with("size", size))
    }

    fn start_hint(&self, caller: &Credentials, hint: Hint, target: &Target, span: Span) -> Result<Started> {
        let (control, volume) = (&self.control, &self.control.volume);
        let name = target.describe();
        let find = || match target {
            Target::Descriptor(number) => {
                control.file_behind(caller, *number, |file| file.reads || (file.writes && !hint.loads()))
            }
            Target::Path(path) => {
                let entry = volume.find(caller, control.relative_path(caller, path)?, 0)?;
                volume.permit_hint(caller, &entry, hint).map(|()| entry)
            }
        };
        let handle = match control.open(OpenMode::default(), find) {
            Err(error) if error.errno == Errno::ISDIR => {
                return find()
                    .and_then(|directory| self.start_tree_hint(caller, hint, directory, &span))
                    .context(|| name);
            }
            opened => opened.context(|| &name)?,
        };
        handle.check_hint(hint, &span)?;
        // Hints on one range keep their order among themselves, too.
        let order = handle
            .queue_command(span.clone(), if hint == Hint::Prefetch { LockMode::Shared } else { LockMode::Exclusive });
        later(async move {
            let _order = order.granted().await;
            Ok(Fields::default().with("files", 1).with("bytes", handle.hint(hint, &span).await.context(|| name)?))
        })
    }

    fn start_tree_hint(&self, caller: &Credentials, hint: Hint, directory: Arc<Entry>, span: &Span) -> Result<Started> {
        if *span != EVERYTHING {
            return Err(Error::invalid("a directory takes no offset= or length="));
        }
        let control = self.control.clone();
        control.volume.permit_hint(caller, &directory, hint)?;
        let covering = control.volume.clone().hint_tree(caller.captured(), directory, hint);
        later(async move {
            let _permit = control.bulk_permits.acquire().await;
            let covered = covering.await?;
            Ok(Fields::default()
                .with("files", covered.files)
                .with("bytes", covered.bytes)
                .with("skipped", covered.skipped))
        })
    }
}

/// Whether it may hear of any file: it can read them all, in the mount or in the stores.
fn is_administrator(caller: &Credentials) -> bool {
    let daemon = rustix::process::geteuid();
    (caller.caller.uid == daemon.as_raw() && !daemon.is_root())
        || caller.is_capable(CapabilitySet::DAC_OVERRIDE | CapabilitySet::DAC_READ_SEARCH)
}
