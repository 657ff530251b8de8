//! Writing a new file under no name, and giving it one only when it is whole.

use std::ffi::OsString;
use std::sync::Arc;

use super::commits::Event;
use super::paths::{MissingDirectories, Resolved, RootedPath};
use super::{AccessMode, Handle, OpenMode, Opener, Volume};
use crate::base::credentials::Credentials;
use crate::base::error::{Errno, Result};
use crate::base::task;
use crate::store::{Entry, NewEntry};

/// A draft that is dropped before it is published leaves no file.
pub struct Draft {
    pub handle: Arc<Handle>,
    parent: Arc<Entry>,
    name: OsString,
}

impl Draft {
    /// Makes the missing directories of `path`. EEXIST if `path` exists.
    pub fn new(volume: &Arc<Volume>, caller: &Credentials, path: RootedPath, size: u64, client: u32) -> Result<Self> {
        volume.lifecycle.check_writable()?;
        let Resolved::Absent(parent, name) = volume.names.resolve_with(caller, path, MissingDirectories::Make)? else {
            return Err(Errno::EXIST.into());
        };
        path.refuse_as_directory()?;
        let owner = volume.names.permit_making(caller, &parent, &name, NewEntry::File)?;
        volume.expendables.refuse_if_over_limit((&parent, &name), || Ok(size))?;
        let entry = volume.names.make_draft(&parent, owner)?;
        let mode = OpenMode { access: AccessMode::Write, opener: Opener::Draft, client };
        let handle = Handle::open_as(volume, &entry, mode, parent.path().map(|directory| directory.join(&name)))?;
        Ok(Self { handle, parent, name })
    }

    /// EEXIST if the name has been taken meanwhile.
    pub async fn publish(self) -> Result<()> {
        let Self { handle, parent, name } = self;
        let volume = &handle.volume;
        volume.commits.claim_and_handle(&handle.file, Event::Flush).await?;
        task::leave_io_thread().await;
        handle.file.stored.check_intact(&(0..handle.size()))?;
        volume.names.publish((&parent, &name), handle.entry(), handle.size())
    }
}
