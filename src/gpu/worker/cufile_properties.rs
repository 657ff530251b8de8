//! What cuFile's driver properties say, and what they prove.

use cudarc::cufile::sys::CUfileDrvProps;
use serde_json::{Map, Value};

use crate::base::size::KIB;

/// `CU_FILE_NVME_SUPPORTED` and `CU_FILE_NVMEOF_SUPPORTED`, which need nvidia-fs.
const NVME_DMA: u32 = 1 << 4 | 1 << 5;
/// `CU_FILE_NVME_P2P_SUPPORTED`, by which cuFile 1.13 and 1.15 report what `P2PDMA` stands for.
const NVME_P2PDMA: u32 = 1 << 11;
/// `CU_FILE_P2P_SUPPORTED`, among the features: the kernel's own P2PDMA.
const P2PDMA: u32 = 1 << 4;
const POLL_MODE: u32 = 1 << 0;
/// `CU_FILE_ALLOW_COMPAT_MODE`, `CU_FILE_POSIX_IO_MODE` and `CU_FILE_FALLBACK_IO_MODE`.
const HOST_FALLBACKS: u32 = 1 << 1 | 1 << 2 | 1 << 4;

pub struct Properties(pub CUfileDrvProps);

impl Properties {
    pub fn supports_gpudirect(&self) -> bool {
        self.0.nvfs.dstatusflags & (NVME_DMA | NVME_P2PDMA) != 0 || self.0.fflags & P2PDMA != 0
    }

    /// cuFile falls back file by file and says nothing, so success proves DMA only where it may not fall back.
    pub fn guarantees_gpudirect(&self) -> bool {
        self.supports_gpudirect() && !self.allows_compat()
    }

    fn allows_compat(&self) -> bool {
        self.0.nvfs.dcontrolflags & HOST_FALLBACKS != 0
    }

    /// Sizes are in bytes, where cuFile's are in KiB.
    pub fn describe(&self) -> Map<String, Value> {
        let (all, nvfs) = (&self.0, &self.0.nvfs);
        let bytes = |kib: u64| Value::from(kib.saturating_mul(KIB));
        let described = [
            ("nvidia_fs_version", format!("{}.{}", nvfs.major_version, nvfs.minor_version).into()),
            ("gpudirect_supported", self.supports_gpudirect().into()),
            ("compat_allowed", self.allows_compat().into()),
            ("poll", (nvfs.dcontrolflags & POLL_MODE != 0).into()),
            ("poll_threshold", bytes(nvfs.poll_thresh_size as u64)),
            ("direct_io_size", bytes(nvfs.max_direct_io_size as u64)),
            ("cache_size", bytes(all.max_device_cache_size.into())),
            ("per_buffer_cache_size", bytes(all.per_buffer_cache_size.into())),
            ("pinned_size", bytes(all.max_device_pinned_mem_size.into())),
            ("max_batch_size", all.max_batch_io_size.into()),
            ("batch_timeout_ms", all.max_batch_io_timeout_msecs.into()),
            ("status_flags", nvfs.dstatusflags.into()),
            ("control_flags", nvfs.dcontrolflags.into()),
            ("feature_flags", all.fflags.into()),
        ];
        described.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }
}
