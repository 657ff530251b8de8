//! What the daemon can learn of the GPUs without a context, which would take their memory from the clients.

use std::sync::Arc;

use super::options::{GpuOptions, RouteChoice};
use super::protocol::Request;
use super::route::DeviceId;
use super::supervisor::{Supervisor, WorkerEnvironment};
use crate::base::error::{Errno, Error, Result};

pub struct Survey {
    devices: Vec<DeviceId>,
    pub cufile: CufileSupport,
}

#[derive(Clone)]
pub enum CufileSupport {
    Gpudirect,
    /// cuFile may still work in compatibility mode.
    NoGpudirect(Error),
    Unusable(Error),
}

impl Survey {
    /// Runs in a worker of its own, since cuFile takes its settings only once in a process.
    pub async fn take(environment: Arc<WorkerEnvironment>, options: &GpuOptions) -> Result<Self> {
        let worker = Supervisor::start(environment).await?;
        let survey = Self::ask(&worker, options).await;
        worker.stop().await;
        survey
    }

    async fn ask(worker: &Supervisor, options: &GpuOptions) -> Result<Self> {
        let devices = worker.call(Request::ListDevices, Vec::new()).await?;
        if options.gpu_route == RouteChoice::Bounce {
            let cufile = CufileSupport::Unusable(Error::invalid("turned off by --gpu-route bounce"));
            return Ok(Self { devices, cufile });
        }
        let cufile = match worker.call(Request::CheckGpudirect, Vec::new()).await {
            Ok(()) => CufileSupport::Gpudirect,
            Err(error) if worker.death().is_some() => CufileSupport::Unusable(error.while_doing("opening its driver")),
            Err(error) => CufileSupport::NoGpudirect(error),
        };
        Ok(Self { devices, cufile })
    }

    pub fn check_sees(&self, device: DeviceId) -> Result<()> {
        if self.devices.contains(&device) {
            return Ok(());
        }
        let count = self.devices.len();
        Err(Error::new(Errno::NODEV, format!("{device} is not among the {count} GPUs the daemon can see")))
    }
}
