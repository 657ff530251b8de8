//! From opening the stores to closing them.

use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::iterator::Signals;

use super::background::{self, is_detached};
use super::job_signals::JOB_SIGNALS;
use super::options::DaemonOptions;
use super::scratch::ScratchSpace;
use super::{log, metrics_server};
use crate::base::allocator::bound_unused_memory;
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Result};
use crate::base::process::{raise_limits, start_thread, unblock_signals};
use crate::base::terminal::Progress;
use crate::base::text::quoted;
use crate::client::STOP_JOB_DAEMON;
use crate::client::mountpoint::{self, IfBusy};
use crate::control::{Control, Job};
use crate::fuse;
use crate::store::{Scan, SetAccess, SetOptions};
use crate::volume::{Clients, RootedPath, Volume};

enum Ending {
    Unmounted(std::io::Result<()>),
    /// By a signal, or by the last task of its job.
    Stopped,
}

fn open_log(options: &DaemonOptions, volume: &Volume) -> Result<()> {
    match &options.log {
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
    let outcome = match &volume.store.set {
        set if set.is_scratch() => "made a scratch volume",
        set if set.is_new => "made a new volume",
        _ => "found an existing volume",
    };
    tracing::info!("{outcome} in {} {}", if stores.len() == 1 { "store" } else { "stores" }, stores.join(", "));
}

/// The sd-notify crate cannot reach an abstract socket, which is what containers are given.
fn tell_systemd() -> Option<()> {
    let name = std::env::var_os("NOTIFY_SOCKET")?;
    let address = name
        .as_bytes()
        .strip_prefix(b"@")
        .map_or_else(|| SocketAddr::from_pathname(&name), SocketAddr::from_abstract_name);
    UnixDatagram::unbound().ok()?.send_to_addr(b"READY=1", &address.ok()?).ok().map(drop)
}

/// Ignores the job's signals, since a job that is told to end may need its swap space until it has ended.
pub fn outlive_job_signals() -> Result<()> {
    _ = rustix::process::setsid();
    Ok(JOB_SIGNALS.into_iter().try_for_each(|signal| signal_hook::flag::register(signal, Arc::default()).map(drop))?)
}

/// SIGXFSZ is caught so that it becomes EFBIG.
fn catch_signals(options: &DaemonOptions) -> Result<Signals> {
    Ok(match options.job {
        Some(_) => Signals::new([STOP_JOB_DAEMON.as_raw(), SIGXFSZ])?,
        None => Signals::new([SIGTERM, SIGINT, SIGHUP, SIGXFSZ])?,
    })
}

pub fn serve(options: &DaemonOptions) -> Result<()> {
    if is_detached() {
        log::keep_backlog();
    }
    raise_limits();
    bound_unused_memory();
    let listener = options.metrics.map(metrics_server::listen).transpose()?;
    // For a scratch volume, catch signals from here on, so that none leaves its directories behind. For any other
    // volume a signal may still interrupt the wait for the stores, or the scan.
    let is_scratch = options.set.access == SetAccess::Scratch;
    let signals = is_scratch.then(|| catch_signals(options)).transpose()?;
    let scratch = is_scratch.then(|| ScratchSpace::create(options)).transpose()?;
    mountpoint::prepare(&options.mountpoint).context(|| format!("mountpoint {}", quoted(&options.mountpoint)))?;
    let paths = scratch.as_ref().map_or_else(|| options.set.paths.clone(), ScratchSpace::paths);
    let volume = Volume::open(&SetOptions { paths, ..options.set.clone() }, options.engine, options.volume)?;
    open_log(options, &volume)?;
    log_stores(&volume);
    let control = Control::new(volume.clone(), options.mountpoint.clone(), options.gpu.clone());
    let started = recover(&volume).and_then(|()| {
        make_expendable(options, &volume)?;
        std::env::set_current_dir("/")?;
        // Caught before the mount exists, so that no signal leaves a dead mount.
        start_serving(options, &control, signals.map_or_else(|| catch_signals(options), Ok)?, listener)
    });
    let endings = started.inspect_err(|_| _ = volume.shut_down(Clients::Gone))?;
    if is_detached() {
        background::leave_terminal()?;
    }
    if options.job.is_none() {
        tell_systemd();
    }
    tracing::info!("mounted at {}", quoted(&options.mountpoint));
    await_ending(&control, &endings)
}

fn recover(volume: &Arc<Volume>) -> Result<()> {
    volume.sizer.start(&volume.notices)?;
    let mut progress = Progress::new();
    volume.durability.recover(Scan::IfNeeded, |so_far| {
        if so_far.files >= 10_000 {
            progress.show(|| format!("scanning the store: {} files", so_far.files));
        }
    })?;
    volume.durability.start_ending_epochs()
}

fn make_expendable(options: &DaemonOptions, volume: &Arc<Volume>) -> Result<()> {
    let daemon = Credentials::own();
    options.expendable.iter().try_for_each(|(path, limit)| {
        let made = volume.names.make_expendable(&daemon, RootedPath { root: &volume.root, path }, *limit);
        made.map(drop).context(|| format!("--expendable {}", quoted(path)))
    })
}

fn start_serving(
    options: &DaemonOptions,
    control: &Arc<Control>,
    mut signals: Signals,
    listener: Option<TcpListener>,
) -> Result<mpsc::Receiver<Ending>> {
    let (on_unmount, endings) = mpsc::channel();
    let on_signal = on_unmount.clone();
    start_thread(move || {
        unblock_signals();
        signals.forever().find(|&signal| signal != SIGXFSZ);
        _ = on_signal.send(Ending::Stopped);
    })?;
    if let Some(job) = &options.job {
        let on_end = on_unmount.clone();
        let (job, first_task) = Job::start(job.identity.clone(), move || _ = on_end.send(Ending::Stopped));
        _ = control.job.set(job);
        start_thread(move || drop((std::io::copy(&mut std::io::stdin(), &mut std::io::sink()), first_task)))?;
    }
    if let Some(listener) = listener {
        let (address, control) = (listener.local_addr()?, control.clone());
        _ = control.metrics_address.set(address);
        start_thread(move || metrics_server::serve(&listener, &control))?;
        tracing::info!("serving metrics at http://{address}/metrics");
    }
    let session = fuse::mount(control, &options.mountpoint, &options.fuse)
        .context(|| format!("cannot mount {}", quoted(&options.mountpoint)))?;
    start_thread(move || _ = on_unmount.send(Ending::Unmounted(session.run())))?;
    Ok(endings)
}

fn await_ending(control: &Control, endings: &mpsc::Receiver<Ending>) -> Result<()> {
    let (volume, mut ending) = (&control.volume, endings.recv().unwrap_or(Ending::Stopped));
    _ = volume.store.set.announce_closing();
    if matches!(ending, Ending::Stopped) {
        if let Some(mountpoint) = control.present_mountpoint() {
            mountpoint::detach(&mountpoint, IfBusy::Detach)
                .unwrap_or_else(|error| tracing::warn!("cannot unmount: {error}"));
        }
        ending = endings.recv_timeout(Duration::from_millis(500)).unwrap_or(Ending::Stopped);
    }
    let clients = if matches!(ending, Ending::Stopped) { Clients::Connected } else { Clients::Gone };
    let written = volume.shut_down(clients);
    volume.kernel.stop_notifying();
    written.context(|| "unmounted, but not everything was written")?;
    tracing::info!("unmounted{}", if volume.store.set.is_scratch() { "" } else { ", with everything written" });
    match ending {
        Ending::Unmounted(served) => served.context(|| "the connection to the kernel failed"),
        Ending::Stopped => Ok(()),
    }
}
