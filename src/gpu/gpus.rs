//! The workers, one a device, each started on first use.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use serde_json::{Map, Value, json};

use super::import::{Device, Import};
use super::options::{GpuOptions, RouteChoice};
use super::protocol::{Capabilities, Request};
use super::route::{DeviceId, GpuRoute};
use super::staging::Slots;
use super::supervisor::{Supervisor, WorkerCounters};
use crate::base::error::{Errno, Error, Result};
use crate::base::notices::Notices;

pub struct Gpus {
    options: GpuOptions,
    notices: Arc<Notices>,
    /// The mount's, which each worker holds so that no client hears of the daemon's death before the worker's.
    connection: Arc<OnceLock<Arc<OwnedFd>>>,
    counters: Arc<WorkerCounters>,
    devices: Mutex<BTreeMap<DeviceId, Arc<Device>>>,
    /// One start at a time, so a flood of unknown UUIDs costs one process.
    starting: async_lock::Mutex<()>,
    /// Set when opening cuFile took a worker down, so that no other waits for the same end.
    cufile_failure: OnceLock<Error>,
}

impl Gpus {
    pub fn new(options: GpuOptions, notices: Arc<Notices>, connection: Arc<OnceLock<Arc<OwnedFd>>>) -> Self {
        Self {
            connection,
            options,
            notices,
            counters: Arc::default(),
            devices: Mutex::default(),
            starting: async_lock::Mutex::new(()),
            cufile_failure: OnceLock::new(),
        }
    }

    pub async fn import(&self, device: [u8; 16], handle: [u8; 64]) -> Result<Import> {
        let id = DeviceId(device);
        if let Some(device) = self.running(id) {
            match Import::open(device.clone(), handle).await {
                // It may have died unnoticed before this request, which deserves a new worker.
                Err(error) if error.errno != Errno::TIMEDOUT && device.worker.death().is_some() => {}
                outcome => return outcome,
            }
        }
        Import::open(self.device(id).await?, handle).await
    }

    pub async fn properties(&self, device: [u8; 16]) -> Result<Value> {
        let id = DeviceId(device);
        let device = self.device(id).await?;
        let mut properties = Map::new();
        properties.insert("device".into(), id.to_string().into());
        properties.insert("route".into(), device.capabilities.route.name().into());
        properties.insert("timeout_seconds".into(), self.options.gpu_timeout.into());
        properties.extend(device.capabilities.properties.clone());
        Ok(properties.into())
    }

    pub fn stats(&self) -> Value {
        let describe = |(id, device): (&DeviceId, &Arc<Device>)| {
            json!({
                "device": id.to_string(),
                "pid": device.worker.pid(),
                "route": device.capabilities.route.name(),
                "imports": device.worker.imports(),
            })
        };
        let workers: Vec<Value> =
            self.devices.lock().iter().filter(|(_, device)| device.worker.death().is_none()).map(describe).collect();
        json!({
            "workers": workers,
            "worker_starts": self.counters.starts.get(),
            "timeouts": self.counters.timeouts.get(),
            "crashes": self.counters.crashes.get(),
        })
    }

    fn running(&self, id: DeviceId) -> Option<Arc<Device>> {
        self.devices.lock().get(&id).filter(|device| device.worker.death().is_none()).cloned()
    }

    async fn device(&self, id: DeviceId) -> Result<Arc<Device>> {
        if let Some(device) = self.running(id) {
            return Ok(device);
        }
        let _permit = self.starting.lock().await;
        if let Some(device) = self.running(id) {
            return Ok(device);
        }
        let device = Arc::new(self.start_device(id).await?);
        self.devices.lock().insert(id, device.clone());
        Ok(device)
    }

    async fn start_device(&self, id: DeviceId) -> Result<Device> {
        let (mut worker, mut slots) = self.start_worker(id).await?;
        let capabilities = if self.options.gpu_route == RouteChoice::Bounce {
            bounce_only("turned off by --gpu-route bounce")
        } else {
            self.open_cufile(&worker).await
        };
        if capabilities.route == GpuRoute::Bounce && worker.death().is_some() {
            (worker, slots) = self.start_worker(id).await?;
        }
        Ok(Device { worker, slots, capabilities })
    }

    async fn start_worker(&self, device: DeviceId) -> Result<(Supervisor, Arc<Slots>)> {
        let (slots, memfd) = Slots::create()?;
        let worker = Supervisor::start(self.options.timeout(), self.notices.clone(), self.counters.clone())?;
        let files = [Arc::new(memfd)].into_iter().chain(self.connection.get().cloned()).collect();
        match worker.call(Request::Start { device }, files).await {
            Ok(()) => Ok((worker, slots)),
            Err(error) => {
                worker.stop().await;
                Err(error)
            }
        }
    }

    async fn open_cufile(&self, worker: &Supervisor) -> Capabilities {
        let opened = match self.cufile_failure.get() {
            Some(failure) => Err(failure.clone()),
            None => worker.call(Request::OpenCufile(self.options.clone()), Vec::new()).await,
        };
        opened.unwrap_or_else(|mut error| {
            if worker.death().is_some() {
                error = self.cufile_failure.get_or_init(|| error.while_doing("opening its driver")).clone();
            }
            self.notices.add(format!(
                "cuFile is unusable ({error}), so GPU transfers take the bounce route; \
                 install GPUDirect Storage, or mount with --gpu-route bounce"
            ));
            bounce_only(&error.to_string())
        })
    }
}

fn bounce_only(reason: &str) -> Capabilities {
    Capabilities { route: GpuRoute::Bounce, properties: Map::from_iter([("cufile_unusable".into(), reason.into())]) }
}
