//! Shows that cuFile moves the right bytes both ways between a GPU and a store.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use super::device::Device;
use super::import::{Extent, Import};
use super::protocol::MemorySource;
use super::route::CopyDirection::{FromGpu, ToGpu};
use crate::base::error::{Error, Result};
use crate::base::task;
use crate::engine::descriptor_path;

const LEN: usize = 1 << 20;

/// `file` is empty, and open for O_DIRECT. It must have a name, by which cuFile opens it again.
pub async fn round_trip(device: Arc<Device>, file: Arc<OwnedFd>) -> Result<()> {
    let import = Import::open(device, MemorySource::New { len: 2 * LEN as u64 }).await?;
    let (slot, staging) = (import.staging_slot().await?, import.staging_memory());
    let whole = |gpu_offset| vec![Extent { file: file.clone(), file_offset: 0, gpu_offset, len: LEN as u64 }];
    let (mut expected, mut found) = (vec![0; LEN], vec![0; LEN]);
    fastrand::fill(&mut expected);
    staging.copy_in(*slot, &expected);
    import.copy(ToGpu, *slot, 0, LEN).await?;
    import.transfer_file(FromGpu, whole(0)).await?;
    import.transfer_file(ToGpu, whole(LEN as u64)).await?;
    import.copy(FromGpu, *slot + LEN, LEN as u64, LEN).await?;
    staging.copy_out(*slot + LEN, &mut found);
    let read_stored = move || {
        let mut stored = vec![0; LEN];
        File::open(descriptor_path(&*file))?.read_exact_at(&mut stored, 0).map(|()| stored)
    };
    if task::unblock(read_stored).await? != expected || found != expected {
        return Err(Error::io("cuFile moved wrong bytes"));
    }
    Ok(())
}
