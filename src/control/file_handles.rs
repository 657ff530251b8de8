//! Names for open files, for clients whose descriptors the daemon cannot see.
//!
//! Only a process that has the file open can ask for its name, and the name allows what that descriptor does.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::caller::OpenFile;
use crate::base::error::{Errno, Error, Result};
use crate::base::text::random_bytes;
use crate::volume::Handle;

pub type FileHandleName = [u8; 16];

/// A name is the number of the kernel's handle, and a secret.
#[derive(Default)]
pub struct FileHandles(Mutex<HashMap<u64, ([u8; 8], OpenFile)>>);

impl FileHandles {
    pub fn name(&self, number: u64, handle: &Handle) -> Result<Vec<u8>> {
        let (mode, id) = (handle.mode(), handle.entry().id);
        let named = (random_bytes()?, OpenFile { id, reads: mode.reads(), writes: mode.writes(), is_verified: true });
        Ok([number.to_be_bytes(), self.0.lock().entry(number).or_insert(named).0].concat())
    }

    pub fn forget(&self, number: u64) {
        self.0.lock().remove(&number);
    }

    pub(super) fn find(&self, name: FileHandleName) -> Result<OpenFile> {
        let name = u128::from_be_bytes(name);
        let found = self.0.lock().get(&((name >> 64) as u64)).copied();
        let found = found.filter(|(secret, _)| u64::from_be_bytes(*secret) == name as u64);
        Ok(found.ok_or_else(|| Error::new(Errno::BADF, "no open file has that handle"))?.1)
    }
}
