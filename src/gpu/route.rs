//! Which way bytes travel, and by what means.

use std::fmt;

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum CopyDirection {
    ToGpu,
    FromGpu,
}

/// A `Compat` route is one on which cuFile may have gone through host memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum GpuRoute {
    Bounce,
    Cufile,
    CufileDirect,
    CufileCompat,
    CufileDirectCompat,
}

impl GpuRoute {
    /// In the order of `route as usize`.
    pub const ALL: [Self; 5] =
        [Self::Bounce, Self::Cufile, Self::CufileDirect, Self::CufileCompat, Self::CufileDirectCompat];

    pub fn name(self) -> &'static str {
        match self {
            Self::Bounce => "bounce",
            Self::Cufile => "cufile",
            Self::CufileDirect => "cufile-direct",
            Self::CufileCompat => "cufile-compat",
            Self::CufileDirectCompat => "cufile-direct-compat",
        }
    }
}

/// A device's UUID, which unlike its ordinal is the same in every process.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DeviceId(pub [u8; 16]);

impl fmt::Display for DeviceId {
    /// As `nvidia-smi -L` prints it.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let groups = [0..4, 4..6, 6..8, 8..10, 10..16].map(|group| hex::encode(&self.0[group]));
        write!(f, "GPU-{}", groups.join("-"))
    }
}
