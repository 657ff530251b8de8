//! The daemon's life: serving, and stopping with everything written.

mod background;
pub mod log;

use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::sync::mpsc;
use std::thread::Builder;
use std::time::Duration;

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM, SIGXFSZ};

pub use background::{detach, is_detached};

use crate::base::allocator::bound_unused_memory;
use crate::base::error::{Context, Result};
use crate::base::process::raise_limits;
use crate::base::terminal::Progress;
use crate::base::text::quoted;
use crate::client::mountpoint::{self, IfBusy};
use crate::control::Control;
use crate::engine::EngineOptions;
use crate::fuse::{self, MountOptions};
use crate::gpu::GpuOptions;
use crate::store::{Scan, SetOptions};
use crate::volume::{Clients, Volume, VolumeOptions};

pub struct DaemonOptions {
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
    let outcome = if volume.store.set.is_new { "made a new volume" } else { "found an existing volume" };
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

pub fn serve(options: &DaemonOptions) -> Result<()> {
    if is_detached() {
        log::keep_backlog();
    }
    mountpoint::prepare(&options.mountpoint).context(|| format!("mountpoint {}", quoted(&options.mountpoint)))?;
    raise_limits();
    bound_unused_memory();
    let volume = Volume::open(&options.set, options.engine, options.volume)?;
    open_log(options, &volume)?;
    log_stores(&volume);
    let mut progress = Progress::new();
    let recovered = volume.root.recover(Scan::IfNeeded, |so_far| {
        if so_far.files >= 10_000 {
            progress.show(|| format!("scanning the store: {} files", so_far.files));
        }
    });
    drop(progress);
    recovered.inspect_err(|_| _ = volume.shut_down(Clients::Gone))?;
    std::env::set_current_dir("/")?;

    // Caught before the mount exists, so that no signal leaves a dead one. SIGXFSZ becomes EFBIG.
    let mut signals = signal_hook::iterator::Signals::new([SIGTERM, SIGINT, SIGHUP, SIGXFSZ])?;
    let control = Control::new(volume.clone(), options.mountpoint.clone(), options.gpu.clone());
    let session = fuse::mount(&control, &options.mountpoint, &options.fuse)
        .context(|| format!("cannot mount {}", quoted(&options.mountpoint)));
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
        background::leave_terminal()?;
    }
    tell_systemd();
    tracing::info!("mounted at {}", quoted(&options.mountpoint));

    let mut ending = endings.recv().unwrap_or(Ending::Signal);
    _ = volume.store.set.announce_closing();
    if matches!(ending, Ending::Signal) {
        // If ours was detached already, another mount may have taken the path.
        if crate::base::mounts::spillfs_at(&options.mountpoint).map(|mount| mount.device)
            == control.device.get().copied()
        {
            mountpoint::detach(&options.mountpoint, IfBusy::Detach)
                .unwrap_or_else(|error| tracing::warn!("cannot unmount: {error}"));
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
