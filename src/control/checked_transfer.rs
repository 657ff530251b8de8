//! A transfer that fits its buffer, which stays registered meanwhile.

use std::sync::Arc;

use async_lock::RwLockReadGuardArc;
use parking_lot::Mutex;

use super::buffers::{Buffers, Registered};
use super::command::Transfer;
use crate::base::error::{Error, Result};
use crate::base::ranges::Span;

pub struct CheckedTransfer {
    pub transfer: Transfer,
    pub buffer: Arc<Registered>,
    pub len: u64,
    _using: RwLockReadGuardArc<()>,
}

impl CheckedTransfer {
    pub fn new(transfer: Transfer, buffers: &Mutex<Buffers>) -> Result<Self> {
        let (number, at) = (transfer.buffer, transfer.at);
        let (buffer, _using) = buffers.lock().get(number)?;
        let size = buffer.size();
        let len = transfer.length.unwrap_or(size.saturating_sub(at));
        if at + len > size {
            return Err(Error::invalid(format!("{len} bytes at {at} do not fit buffer {number}, which has {size}")));
        }
        // Checked this early so that a transfer from a bad buffer does not create its file.
        buffer.check_reaches(at + len)?;
        Ok(Self { transfer, buffer, len, _using })
    }

    pub fn span(&self) -> Span {
        self.transfer.offset..self.transfer.offset + self.len
    }
}
