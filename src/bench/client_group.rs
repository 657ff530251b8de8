//! The client processes of one phase.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::job::{ClientJob, ClientOutcome, Message};
use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::own_subcommand;

/// Turns the signals that end a program into an error, so that everything is cleaned up on the way out.
#[derive(Clone)]
pub struct Interruption(Arc<AtomicBool>);

impl Interruption {
    pub fn catch() -> Result<Self> {
        let flag = Arc::new(AtomicBool::new(false));
        for signal in [SIGINT, SIGTERM, SIGHUP] {
            signal_hook::flag::register(signal, flag.clone())?;
        }
        Ok(Self(flag))
    }

    pub fn check(&self) -> Result<()> {
        if self.0.load(Relaxed) { Err(Error::new(Errno::INTR, "interrupted")) } else { Ok(()) }
    }
}

/// This program again, out of reach of Ctrl-C, so that the bench decides the order of stopping.
pub fn own_command(subcommand: &str) -> Command {
    let mut command = own_subcommand(subcommand);
    command.env("SPILLFS_LOG", "error").process_group(0);
    command
}

/// Killed and reaped on drop.
pub struct ClientGroup {
    clients: Vec<Child>,
    messages: mpsc::Receiver<Message>,
    interruption: Interruption,
}

impl ClientGroup {
    /// Returns once every client is ready.
    pub fn start(jobs: &[ClientJob], interruption: &Interruption) -> Result<Self> {
        let (sender, messages) = mpsc::channel();
        let mut group = Self { clients: Vec::new(), messages, interruption: interruption.clone() };
        for job in jobs {
            let spawned = own_command("bench-client").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn();
            let mut client = spawned.context(|| "cannot start a client")?;
            send(&mut client, &serde_json::json!(job).to_string());
            let (output, sender) = (client.stdout.take(), sender.clone());
            group.clients.push(client);
            std::thread::Builder::new().spawn(move || output.map(|output| forward(output, &sender)))?;
        }
        for _ in jobs {
            group.next()?;
        }
        Ok(group)
    }

    /// Starts all clients, and gives the time until the last one finished.
    pub fn run(mut self, mut on_progress: impl FnMut(u64)) -> Result<(Duration, Vec<ClientOutcome>)> {
        let started = Instant::now();
        self.clients.iter_mut().for_each(|client| send(client, "go"));
        let (mut moved, mut elapsed, mut outcomes) = (0, Duration::ZERO, Vec::new());
        while outcomes.len() < self.clients.len() {
            match self.next()? {
                Message::Moved(bytes) => {
                    moved += bytes;
                    on_progress(moved);
                }
                Message::Finished => elapsed = started.elapsed(),
                Message::Done(outcome) => outcomes.push(outcome),
                Message::Ready | Message::Failed(_) => {}
            }
        }
        Ok((elapsed, outcomes))
    }

    fn next(&self) -> Result<Message> {
        loop {
            self.interruption.check()?;
            match self.messages.recv_timeout(Duration::from_millis(50)) {
                Ok(Message::Failed(why)) => return Err(Error::io(why)),
                Ok(message) => return Ok(message),
                Err(mpsc::RecvTimeoutError::Timeout) => {}
                Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Error::io("the clients are gone")),
            }
        }
    }
}

/// A client that cannot be written to has died, which its output shows.
fn send(client: &mut Child, line: &str) {
    if let Some(input) = &mut client.stdin {
        _ = writeln!(input, "{line}");
    }
}

fn forward(output: impl std::io::Read, sender: &mpsc::Sender<Message>) {
    // A GPU library may print lines of its own.
    let lines = BufReader::new(output).split(b'\n').map_while(Result::ok);
    for message in lines.filter_map(|line| serde_json::from_slice(&line).ok()) {
        let is_last = matches!(message, Message::Done(_) | Message::Failed(_));
        if sender.send(message).is_err() || is_last {
            return;
        }
    }
    _ = sender.send(Message::Failed("a client process died".into()));
}

impl Drop for ClientGroup {
    fn drop(&mut self) {
        for client in &mut self.clients {
            _ = client.kill();
            _ = client.wait();
        }
    }
}
