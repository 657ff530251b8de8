//! A daemon that lasts for one phase, so that its cache is cold and its stats cover that phase alone.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::time::Duration;

use rustix::process::Signal;

use super::client_group::{Interruption, own_command};
use crate::base::error::{Context, Error, Result};
use crate::base::mounts;
use crate::base::size::format_size;
use crate::client::mountpoint::{self, IfBusy};
use crate::engine::EngineOptions;

/// The flags that turn the default options into `options`.
pub fn engine_flags(options: EngineOptions) -> Vec<String> {
    let defaults = EngineOptions::default();
    let block_size = format_size(options.block_size).replace(' ', "").replace("iB", "");
    let flags = [
        (options.block_size != defaults.block_size, format!("--block-size {block_size}")),
        (options.queue_depth != defaults.queue_depth, format!("--queue-depth {}", options.queue_depth)),
        (options.io_threads != defaults.io_threads, format!("--io-threads {}", options.io_threads)),
        (options.single_submit, "--single-submit".into()),
        (options.sequential, "--sequential".into()),
        (options.validate, "--validate".into()),
    ];
    flags.iter().filter(|(is_set, _)| *is_set).flat_map(|(_, flag)| flag.split(' ')).map(Into::into).collect()
}

/// Killed and unmounted on drop.
pub struct Server {
    process: Child,
    pub mountpoint: PathBuf,
    log: PathBuf,
}

impl Server {
    /// Mounts a store in each of `homes`; the first also gets the mountpoint and the daemon's other files.
    pub fn start(homes: &[PathBuf], cache: u64, engine: EngineOptions, interruption: &Interruption) -> Result<Self> {
        let home: &Path = homes.first().ok_or_else(|| Error::invalid("there is no directory"))?;
        let (mountpoint, log) = (home.join("mount"), home.join("log"));
        let mut command = own_command("bench-daemon");
        command.arg(&mountpoint).args(["--foreground", "--cache", &cache.to_string()]).args(engine_flags(engine));
        for home in homes {
            command.arg("--store").arg(home.join("store"));
        }
        command.env("XDG_STATE_HOME", home.join("state")).env_remove("NOTIFY_SOCKET");
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(&log)?);
        let mut server = Self { process: command.spawn().context(|| "cannot start a daemon")?, mountpoint, log };
        while mounts::spillfs_at(&server.mountpoint).is_none() {
            interruption.check()?;
            if server.process.try_wait()?.is_some() {
                return Err(server.logged_error().while_doing("cannot mount"));
            }
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(server)
    }

    /// Stops cleanly, so that the next daemon finds the files whole.
    pub fn stop(mut self) -> Result<()> {
        rustix::process::kill_process(rustix::process::Pid::from_child(&self.process), Signal::TERM)?;
        if self.process.wait()?.success() { Ok(()) } else { Err(self.logged_error().while_doing("cannot unmount")) }
    }

    fn logged_error(&self) -> Error {
        let log = std::fs::read(&self.log).unwrap_or_default();
        match String::from_utf8_lossy(&log).trim().trim_start_matches("spillfs: ") {
            "" => Error::io("the daemon died"),
            words => Error::io(words),
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
        if mounts::spillfs_at(&self.mountpoint).is_some() {
            _ = mountpoint::detach(&self.mountpoint, IfBusy::Detach);
        }
    }
}
