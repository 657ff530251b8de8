//! The workers, one a device, and the route that clients are advised to take to each.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Map, Value, json};

use super::device::Device;
use super::import::Import;
use super::options::{GpuOptions, RouteChoice};
use super::protocol::MemorySource;
use super::route::{DeviceId, GpuRoute};
use super::self_test;
use super::supervisor::WorkerEnvironment;
use super::survey::{CufileSupport, Survey};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::notices::Notices;
use crate::base::task;
use crate::store::Store;

/// For this long after a worker has failed to start, the same error is returned without starting another process.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// The client copies between the GPU and its own shared memory.
const HOST_COPY: &str = "host-copy";

/// What a client would rather have, since bytes that bypass the host cannot be summed.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Preference {
    Checksums,
    Gpudirect,
}

#[derive(Clone, Serialize)]
pub struct RouteAdvice {
    pub route: &'static str,
    pub reason: String,
}

/// The workers that a session keeps alive between its registrations.
#[derive(Default)]
pub struct WorkersInUse(Mutex<BTreeMap<DeviceId, Arc<Device>>>);

struct DeviceState {
    running: Mutex<Weak<Device>>,
    start: async_lock::Mutex<StartState>,
    /// Held for the self-test.
    testing: async_lock::Mutex<()>,
    /// Indexed by whether the route must preserve checksums.
    advice: [OnceLock<RouteAdvice>; 2],
}

struct StartState {
    cufile: CufileSupport,
    failure: Option<(Instant, Error)>,
}

pub struct Gpus {
    options: GpuOptions,
    store: Arc<Store>,
    environment: Arc<WorkerEnvironment>,
    /// The latest survey, kept so that a flood of unknown UUIDs costs one process.
    survey: async_lock::Mutex<Option<(Instant, Result<Survey>)>>,
    /// Only the devices that a survey has seen.
    devices: Mutex<BTreeMap<DeviceId, Arc<DeviceState>>>,
}

impl Gpus {
    pub fn new(
        options: GpuOptions,
        store: Arc<Store>,
        notices: Arc<Notices>,
        connection: Arc<OnceLock<Arc<OwnedFd>>>,
    ) -> Self {
        let (timeout, counters) = (options.timeout(), Default::default());
        let environment = Arc::new(WorkerEnvironment { timeout, notices, connection, counters });
        Self { options, store, environment, survey: Default::default(), devices: Mutex::default() }
    }

    pub async fn import(&self, user: &WorkersInUse, device: [u8; 16], handle: [u8; 64]) -> Result<Import> {
        let (id, mut may_retry) = (DeviceId(device), true);
        loop {
            let device = self.device(id).await?;
            user.0.lock().insert(id, device.clone());
            match Import::open(device.clone(), MemorySource::IpcHandle(handle.into())).await {
                // The worker may have died unnoticed before this request, so try once more with a new one.
                Err(error) if may_retry && error.errno != Errno::TIMEDOUT && device.worker.death().is_some() => {
                    may_retry = false;
                }
                outcome => return outcome,
            }
        }
    }

    pub async fn properties(&self, user: &WorkersInUse, device: [u8; 16]) -> Result<Value> {
        let id = DeviceId(device);
        let device = self.device(id).await?;
        user.0.lock().insert(id, device.clone());
        let mut properties = Map::new();
        properties.insert("device".into(), id.to_string().into());
        properties.insert("route".into(), device.capabilities.route.name().into());
        properties.insert("timeout_seconds".into(), self.options.gpu_timeout.into());
        properties.extend(device.capabilities.properties.clone());
        Ok(properties.into())
    }

    pub async fn advise(&self, user: &WorkersInUse, device: [u8; 16], preference: Preference) -> RouteAdvice {
        let id = DeviceId(device);
        let needs_checksums = self.store.set.checksum
            && preference == Preference::Checksums
            && self.options.gpu_route != RouteChoice::CufileDirect;
        let host_copy = |why: Error| RouteAdvice { route: HOST_COPY, reason: why.to_string() };
        let state = match self.state_of(id).await {
            Ok(state) => state,
            Err(error) => return host_copy(error),
        };
        let _one_test = state.testing.lock().await;
        let known = &state.advice[usize::from(needs_checksums)];
        if let Some(advice) = known.get() {
            return advice.clone();
        }
        // A failure to get a context is not remembered as advice, since the GPU may have room later.
        let device = match self.rules_out_gpudirect(&state).await {
            _ if needs_checksums => Err(Error::invalid("with checksums, the bytes must pass the host anyway")),
            Some(why) => Err(why),
            None => match self.device(id).await {
                Ok(device) => self.test_gpudirect(&device).await.map(|reason| (device, reason)),
                Err(error) => return host_copy(error),
            },
        };
        let advice = device.map_or_else(host_copy, |(device, reason)| {
            let route = device.capabilities.route.name();
            user.0.lock().insert(id, device);
            RouteAdvice { route, reason: reason.into() }
        });
        tracing::info!("clients of {id} are advised to take the route {}: {}", advice.route, advice.reason);
        known.get_or_init(|| advice).clone()
    }

    async fn rules_out_gpudirect(&self, state: &DeviceState) -> Option<Error> {
        match &state.start.lock().await.cufile {
            CufileSupport::Unusable(why) => Some(why.clone().while_doing("cuFile is unusable")),
            CufileSupport::NoGpudirect(why) if self.options.gpu_route != RouteChoice::CufileDirect => {
                Some(why.clone().while_doing("there is no GPUDirect"))
            }
            _ => None,
        }
    }

    /// Gives the reason to take the daemon's route.
    async fn test_gpudirect(&self, device: &Arc<Device>) -> Result<&'static str> {
        if let Some(why) = device.capabilities.properties.get("cufile_unusable").and_then(Value::as_str) {
            return Err(Error::io(format!("cuFile is unusable: {why}")));
        }
        for member in 0..self.store.set.members.len() {
            let store = self.store.clone();
            let test = async {
                let scratch = task::unblock(move || store.set.members[member].scratch_file()).await?;
                self_test::round_trip(device.clone(), scratch.file.clone()).await
            };
            test.await.context(|| format!("the self-test failed on {}", self.store.set.describe(member)))?;
        }
        match device.capabilities.route {
            GpuRoute::Cufile | GpuRoute::CufileDirect => Ok("the self-test has shown GPUDirect on every store"),
            _ if self.options.gpu_route == RouteChoice::CufileDirect => Ok("the mount has --gpu-route cufile-direct"),
            _ => Err(Error::io("cuFile may copy through host memory")),
        }
    }

    pub fn stats(&self) -> Value {
        let (mut workers, mut advice) = (Vec::new(), Map::new());
        for (id, state) in self.devices.lock().iter() {
            workers.extend(state.running().map(|device| {
                json!({
                    "device": id.to_string(),
                    "pid": device.worker.pid(),
                    "route": device.capabilities.route.name(),
                    "imports": device.imports,
                })
            }));
            advice.extend(state.advice.iter().find_map(OnceLock::get).map(|advice| (id.to_string(), json!(advice))));
        }
        let counters = &self.environment.counters;
        json!({
            "workers": workers,
            "advice": advice,
            "worker_starts": counters.starts,
            "timeouts": counters.timeouts,
            "crashes": counters.crashes,
            "cufile_failures": counters.cufile_failures,
        })
    }

    async fn state_of(&self, id: DeviceId) -> Result<Arc<DeviceState>> {
        if let Some(state) = self.devices.lock().get(&id) {
            return Ok(state.clone());
        }
        let mut latest = self.survey.lock().await;
        let sees = |survey: &Result<Survey>| survey.as_ref().is_ok_and(|survey| survey.check_sees(id).is_ok());
        let (_, survey) = match latest.take().filter(|(time, survey)| sees(survey) || time.elapsed() < RETRY_AFTER) {
            Some(known) => latest.insert(known),
            None => {
                let survey = Survey::take(self.environment.clone(), &self.options).await;
                latest.insert((Instant::now(), survey))
            }
        };
        let survey = survey.as_ref().map_err(Error::clone)?;
        survey.check_sees(id)?;
        let new = || Arc::new(DeviceState::new(survey.cufile.clone()));
        Ok(self.devices.lock().entry(id).or_insert_with(new).clone())
    }

    async fn device(&self, id: DeviceId) -> Result<Arc<Device>> {
        let state = self.state_of(id).await?;
        let mut start = state.start.lock().await;
        if let Some(device) = state.running() {
            return Ok(device);
        }
        if let Some((_, error)) = start.failure.as_ref().filter(|(time, _)| time.elapsed() < RETRY_AFTER) {
            return Err(error.clone());
        }
        let started = Device::start(id, &self.environment, &self.options, &mut start.cufile).await;
        let device = Arc::new(started.inspect_err(|error| start.failure = Some((Instant::now(), error.clone())))?);
        *state.running.lock() = Arc::downgrade(&device);
        Ok(device)
    }
}

impl DeviceState {
    fn new(cufile: CufileSupport) -> Self {
        let start = async_lock::Mutex::new(StartState { cufile, failure: None });
        Self { running: Mutex::default(), start, testing: Default::default(), advice: Default::default() }
    }

    fn running(&self) -> Option<Arc<Device>> {
        self.running.lock().upgrade().filter(|device| device.worker.death().is_none())
    }
}
