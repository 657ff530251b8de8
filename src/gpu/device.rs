//! A worker that has a context on one GPU, with its staging memory. The worker ends when its last user is gone.

use std::sync::Arc;

use async_lock::Semaphore;
use serde_json::Map;

use super::options::{GpuOptions, RouteChoice};
use super::protocol::{Capabilities, CompatMode, Request};
use super::route::{DeviceId, GpuRoute};
use super::staging::Staging;
use super::supervisor::{Supervisor, WorkerEnvironment};
use super::survey::CufileSupport;
use crate::base::error::{Error, Result};
use crate::base::measure::Counter;

/// Transfers under way on one device. Each holds descriptors and memory.
const TURNS: usize = 16;

pub struct Device {
    pub worker: Supervisor,
    pub staging: Staging,
    pub capabilities: Capabilities,
    pub turns: Semaphore,
    pub imports: Counter,
}

impl Device {
    /// If opening cuFile crashes or hangs the worker, `cufile` is set to unusable, and a new worker is started without
    /// cuFile.
    pub async fn start(
        id: DeviceId,
        environment: &Arc<WorkerEnvironment>,
        options: &GpuOptions,
        cufile: &mut CufileSupport,
    ) -> Result<Self> {
        let (mut worker, mut staging) = start_worker(id, environment).await?;
        let open = |compat_mode| worker.call(Request::OpenCufile { options: options.clone(), compat_mode }, Vec::new());
        let mut opened = match cufile {
            CufileSupport::Gpudirect => open(CompatMode::Forbidden).await,
            CufileSupport::NoGpudirect(_) => open(CompatMode::AsConfigured).await,
            CufileSupport::Unusable(why) => Err(why.clone()),
        };
        if let Some(death) = worker.death() {
            let why = death.while_doing("opening its driver");
            (*cufile, opened) = (CufileSupport::Unusable(why.clone()), Err(why));
            (worker, staging) = start_worker(id, environment).await?;
        }
        let capabilities = opened.unwrap_or_else(|why| {
            if options.gpu_route != RouteChoice::Bounce {
                environment.notices.add(format!(
                    "cuFile is unusable ({why}), so GPU transfers take the bounce route; \
                     install GPUDirect Storage, or mount with --gpu-route bounce"
                ));
            }
            bounce_only(&why)
        });
        Ok(Self { worker, staging, capabilities, turns: Semaphore::new(TURNS), imports: Counter::default() })
    }
}

async fn start_worker(device: DeviceId, environment: &Arc<WorkerEnvironment>) -> Result<(Supervisor, Staging)> {
    let (staging, memfd) = Staging::create()?;
    let worker = Supervisor::start(environment.clone()).await?;
    match worker.call(Request::Start { device }, vec![Arc::new(memfd)]).await {
        Ok(()) => Ok((worker, staging)),
        Err(error) => {
            worker.stop().await;
            Err(error.while_doing(format_args!("the daemon gets no context on {device}")))
        }
    }
}

fn bounce_only(why: &Error) -> Capabilities {
    let properties = Map::from_iter([("cufile_unusable".into(), why.to_string().into())]);
    Capabilities { route: GpuRoute::Bounce, properties }
}
