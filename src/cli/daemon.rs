//! The daemon's life: going to the background, serving, and stopping with everything written.

use std::fs::File;
use std::io::{Read, Write};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, ExitCode, Stdio};
use std::sync::mpsc;
use std::thread::Builder;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

use super::output::Progress;
use super::{log, mountpoint};
use crate::base::error::{Context, Error, Result};
use crate::base::text::quoted;
use crate::control::Control;
use crate::engine::EngineOptions;
use crate::fuse::{self, MountOptions};
use crate::gpu::GpuOptions;
use crate::store::SetOptions;
use crate::volume::{Clients, Volume, VolumeOptions};

/// Set for the copy of this program that stays behind.
const DETACHED: &str = "SPILLFS_DETACHED";
const READY: &[u8] = b"ready";

pub struct Plan {
    pub mountpoint: PathBuf,
    pub set: SetOptions,
    pub engine: EngineOptions,
    pub volume: VolumeOptions,
    pub fuse: MountOptions,
    pub gpu: GpuOptions,
    pub log: Option<PathBuf>,
}

enum Ending {
    Unmounted(std::io::Result<()>),
    Signal,
}

pub fn is_detached() -> bool {
    std::env::var_os(DETACHED).is_some()
}

/// Runs this command again as a daemon, and waits until it is ready or has said why not.
pub fn detach() -> Result<ExitCode> {
    let mut arguments = std::env::args_os();
    let mut command = Command::new(std::env::current_exe()?);
    command.arg0(arguments.next().unwrap_or_default()).args(arguments).env(DETACHED, "1");
    let mut daemon =
        command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn().context(|| "cannot start the daemon")?;
    let mut report = Vec::new();
    daemon.stdout.take().map(|mut pipe| pipe.read_to_end(&mut report)).transpose()?;
    if report == READY {
        return Ok(ExitCode::SUCCESS);
    }
    match daemon.wait()? {
        status if status.code().is_some() => Ok(ExitCode::FAILURE),
        status => Err(Error::io(format!("the daemon ended before the mount was ready ({status})"))),
    }
}

/// Takes whatever the hard limits allow.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}

fn open_log(plan: &Plan, volume: &Volume) -> Result<()> {
    match &plan.log {
        Some(path) => log::open_file(path)?,
        // A store on a full drive must still mount, so that files can be deleted.
        None if is_detached() => log::open_file(&volume.store.set.members[0].path.join("spillfs.log"))
            .unwrap_or_else(|error| tracing::warn!("{error}")),
        None => {}
    }
    Ok(())
}

fn log_stores(volume: &Volume) {
    let stores: Vec<String> = volume.store.set.members.iter().map(|member| quoted(&member.path)).collect();
    let outcome = if volume.store.set.is_new { "made a new volume" } else { "found an existing volume" };
    tracing::info!("{outcome} in {} {}", if stores.len() == 1 { "store" } else { "stores" }, stores.join(", "));
}

/// Lets go of the terminal and of the waiting parent.
fn leave_terminal() -> Result<()> {
    let nothing = File::options().write(true).open("/dev/null")?;
    _ = rustix::process::setsid();
    log::replace_stderr(&nothing)?;
    _ = std::io::stdout().write_all(READY).and_then(|()| std::io::stdout().flush());
    Ok(rustix::stdio::dup2_stdout(&nothing)?)
}

fn tell_systemd() -> Option<()> {
    let name = std::env::var_os("NOTIFY_SOCKET")?;
    let address = name
        .as_bytes()
        .strip_prefix(b"@")
        .map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name);
    UnixDatagram::unbound().ok()?.send_to_addr(b"READY=1", &address.ok()?).ok().map(drop)
}

pub fn serve(plan: &Plan) -> Result<()> {
    raise_limits();
    let volume = Volume::open(&plan.set, plan.engine, plan.volume)?;
    open_log(plan, &volume)?;
    log_stores(&volume);
    let mut progress = Progress::new();
    let recovered = volume.root.recover(false, |so_far| {
        if so_far.files >= 10_000 {
            progress.show(|| format!("scanning the store: {} files", so_far.files));
        }
    });
    drop(progress);
    recovered.inspect_err(|_| _ = volume.shut_down(Clients::Gone))?;
    std::env::set_current_dir("/")?;

    // Caught before the mount exists, so that no signal leaves a dead one. SIGXFSZ becomes EFBIG.
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP, SIGXFSZ])?;
    let control = Control::new(volume.clone(), plan.mountpoint.clone(), plan.gpu.clone());
    let session = fuse::mount(&control, &plan.mountpoint, &plan.fuse)
        .context(|| format!("cannot mount {}", quoted(&plan.mountpoint)));
    let session = session.inspect_err(|_| _ = volume.shut_down(Clients::Gone))?;
    let (on_signal, endings) = mpsc::channel();
    let on_unmount = on_signal.clone();
    let await_signal =
        move || signals.forever().find(|&signal| signal != SIGXFSZ).map(|_| on_signal.send(Ending::Signal));
    let started = Builder::new()
        .spawn(await_signal)
        .and_then(|_| Builder::new().spawn(move || on_unmount.send(Ending::Unmounted(session.run()))));
    started
        .inspect_err(|_| _ = volume.shut_down(Clients::Gone))
        .context(|| "cannot start threads; raise `ulimit -u`")?;
    if is_detached() {
        leave_terminal()?;
    }
    tell_systemd();
    tracing::info!("mounted at {}", quoted(&plan.mountpoint));

    let mut ending = endings.recv().unwrap_or(Ending::Signal);
    _ = volume.store.set.announce(true);
    if matches!(ending, Ending::Signal) {
        // If ours was detached already, another mount may have taken the path.
        if crate::base::mounts::spillfs_at(&plan.mountpoint).map(|mount| mount.device) == control.device.get().copied()
        {
            _ = mountpoint::detach(&plan.mountpoint, true)
                .inspect_err(|error| tracing::warn!("cannot unmount: {error}"));
        }
        ending = endings.recv_timeout(Duration::from_millis(500)).unwrap_or(Ending::Signal);
    }
    let clients = if matches!(ending, Ending::Signal) { Clients::Connected } else { Clients::Gone };
    volume.shut_down(clients).context(|| "unmounted, but not everything was written")?;
    tracing::info!("unmounted, with everything written");
    match ending {
        Ending::Unmounted(served) => served.context(|| "the connection to the kernel failed"),
        Ending::Signal => Ok(()),
    }
}
