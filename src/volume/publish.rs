//! Writing a new file under no name, and giving it one only when it is whole.

use std::ffi::OsString;
use std::sync::Arc;

use super::paths::{MissingDirectories, Resolved, RootedPath};
use super::{Handle, OpenMode, Volume};
use crate::base::credentials::Credentials;
use crate::base::error::{Errno, Result};
use crate::base::task;
use crate::store::{Entry, NewEntry};

/// Dropped unpublished, it leaves nothing.
pub struct Draft {
    pub handle: Arc<Handle>,
    parent: Arc<Entry>,
    name: OsString,
}

impl Volume {
    /// Makes the missing directories of `path`. EEXIST if it leads to anything.
    pub fn draft(self: &Arc<Self>, caller: &Credentials, path: RootedPath, size: u64, client: u32) -> Result<Draft> {
        self.check_writable()?;
        let Resolved::Absent(parent, name) = self.resolve_with(caller, path, MissingDirectories::Make)? else {
            return Err(Errno::EXIST.into());
        };
        path.refuse_as_directory()?;
        let owner = self.permit_making(caller, &parent, &name, NewEntry::File)?;
        self.expendables.place_in(&parent, &name).map(|place| place.refuse_if_larger(size)).transpose()?;
        let entry = self.make_draft(&parent, owner)?;
        let mode = OpenMode { writes: true, is_draft: true, client, ..OpenMode::default() };
        let handle = self.open_as(&entry, mode, parent.path().map(|directory| directory.join(&name)))?;
        Ok(Draft { handle, parent, name })
    }
}

impl Draft {
    /// EEXIST if another has been quicker.
    pub async fn publish(self) -> Result<()> {
        let Self { handle, parent, name } = self;
        let volume = &handle.volume;
        drop(volume.commit(&handle.file).await?);
        task::leave_io_thread().await;
        handle.file.stored.check_intact(&(0..handle.size()))?;
        let publish = |parent: &Arc<Entry>| parent.publish(&name, handle.entry()).map(|()| parent.clone());
        let parent = volume.with_room(|| 0, || volume.in_remade(&parent, publish))?;
        volume.count_made(handle.entry(), handle.size());
        volume.drop_known_attributes(&parent);
        Ok(())
    }
}
