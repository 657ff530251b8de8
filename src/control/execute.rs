//! Checks a command against its caller's rights, and starts it.

use std::path::Path;
use std::sync::Arc;

use futures::FutureExt;
use futures::future::BoxFuture;
use rustix::fs::FileType;

use super::buffers::{MOST_BUFFERS, Memory, Registered};
use super::command::{Command, PROTOCOL_VERSION, Target};
use super::lines::LONGEST_LINE;
use super::reply::Fields;
use super::session::MOST_TICKETS;
use super::{Control, Session, client, plan};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::Caller;
use crate::base::ranges::{EVERYTHING, Span};
use crate::base::text::quoted;
use crate::store::Entry;
use crate::volume::{Hint, OpenMode, READ, WRITE};

pub enum Started {
    Done(Fields),
    Running(BoxFuture<'static, Result<Fields>>),
}

pub fn later(work: impl Future<Output = Result<Fields>> + Send + 'static) -> Result<Started> {
    Ok(Started::Running(work.boxed()))
}

impl Control {
    /// An absolute path is taken if it lies under the mountpoint.
    pub(super) fn relative<'a>(&self, path: &'a Path) -> &'a Path {
        path.strip_prefix(&self.mountpoint).unwrap_or(path)
    }

    /// The file behind one of the caller's descriptors, whose access mode must pass `suffices`.
    pub(super) fn behind(
        &self,
        caller: &Caller,
        number: u32,
        suffices: impl Fn(&client::OpenFile) -> bool,
    ) -> Result<Arc<Entry>> {
        let file = client::open_file(caller, number, self.device.get().copied())?;
        if !suffices(&file) {
            return Err(Error::new(Errno::BADF, format!("descriptor {number} is not open for that kind of access")));
        }
        self.volume.entry(file.id).map_err(|_| Error::invalid(format!("descriptor {number} is not an ordinary file")))
    }
}

impl Session {
    pub(super) fn start(self: &Arc<Self>, caller: &Caller, command: Command) -> Result<Started> {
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
                let memory = client::map_memory(caller, descriptor)?;
                let shares = vec![control.buffers.take(1)?, control.registered_bytes.take(memory.len() as u64)?];
                self.register(Registered::new(Memory::Host(Arc::new(memory)), shares))?
            }
            Command::RegisterGpu { device, handle } => {
                let (session, shares) = (self.clone(), vec![control.buffers.take(1)?]);
                return later(async move {
                    let import = session.control.gpus.import(device, handle).await?;
                    session.register(Registered::new(Memory::Gpu(import), shares))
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
                let canonical = volume.canonical(caller, control.relative(&path), WRITE).context(|| quoted(&path))?;
                volume.labels.set(canonical, label).map(|()| fields)?
            }
            Command::Plan(path) => {
                let mode = OpenMode { reads: true, ..OpenMode::default() };
                let opened =
                    volume.find(caller, control.relative(&path), READ).and_then(|entry| volume.open_file(&entry, mode));
                let handle = opened.and_then(plan::check_size).context(|| quoted(&path))?;
                return later(plan::load(control.clone(), *caller, handle));
            }
            Command::Sync => {
                let (volume, is_privileged) =
                    (volume.clone(), [0, rustix::process::geteuid().as_raw()].contains(&caller.uid));
                // Anyone may sync, as with sync(1), but the cause of a failure names someone's file.
                let discreet = move |error: Error| if is_privileged { error } else { error.errno.into() };
                return later(async move { volume.sync_all().await.map(|()| fields).map_err(discreet) });
            }
            Command::Unplan => {
                volume.clear_plans(caller.uid);
                fields
            }
        };
        Ok(Started::Done(done))
    }

    fn register(&self, buffer: Registered) -> Result<Fields> {
        let size = buffer.size();
        Ok(Fields::default().with("buffer", self.buffers.lock().add(buffer)?).with("size", size))
    }

    fn start_hint(&self, caller: &Caller, hint: Hint, target: &Target, span: Span) -> Result<Started> {
        let (control, volume) = (&self.control, &self.control.volume);
        let entry = match target {
            Target::Descriptor(number) => {
                control.behind(caller, *number, |file| file.reads || (file.writes && !hint.loads()))?
            }
            Target::Path(path) => {
                let found = volume.find(caller, control.relative(path), 0);
                found
                    .and_then(|entry| volume.permit_hint(caller, &entry, hint).map(|()| entry))
                    .context(|| quoted(path))?
            }
        };
        if entry.kind == FileType::Directory {
            if span != EVERYTHING {
                return Err(Error::invalid("a directory takes no offset= or length="));
            }
            volume.permit_hint(caller, &entry, hint).context(|| entry.describe())?;
            let (control, covering) = (control.clone(), volume.clone().hint_tree(*caller, entry, hint));
            return later(async move {
                let _turn = control.bulk_turns.acquire().await;
                let covered = covering.await?;
                Ok(Fields::default()
                    .with("files", covered.files)
                    .with("bytes", covered.bytes)
                    .with("skipped", covered.skipped))
            });
        }
        let handle = volume.open_file(&entry, OpenMode::default()).context(|| entry.describe())?;
        handle.check_hint(hint, &span)?;
        // Hints on one range keep their order among themselves, too.
        let turn = handle.take_turn(span.clone(), hint != Hint::Prefetch);
        later(async move {
            let _turn = turn.granted().await;
            Ok(Fields::default().with("files", 1).with("bytes", handle.hint(hint, &span).await?))
        })
    }
}
