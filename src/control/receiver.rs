//! Fetches a client's memory from the socket that it has bound in `.spillfs`.
//!
//! A child process does this, because a daemon that waits on its own mount cannot be killed. Connecting to the socket
//! would be such a wait, and so would closing a file of the mount, which a client might send.

use std::ffi::OsStr;
use std::io::{IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::{ExitCode, Stdio};
use std::time::Duration;

use rustix::net::{self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::process::own_subcommand;
use crate::engine::seals_of;
use crate::volume::SPECIAL_DIRECTORY;

const TIME_LIMIT: Duration = Duration::from_secs(10);

/// This call blocks. The client is first sent `token`, by which it knows that the request is for its own session.
pub fn fetch(mountpoint: &Path, name: &OsStr, token: &[u8]) -> Result<OwnedFd> {
    let (mut ours, theirs) = UnixStream::pair()?;
    ours.write_all(token)?;
    ours.shutdown(std::net::Shutdown::Write)?;
    ours.set_read_timeout(Some(TIME_LIMIT))?;
    let mut child = own_subcommand("receive-memory")
        .arg(mountpoint.join(SPECIAL_DIRECTORY).join(name))
        .stdin(OwnedFd::from(theirs))
        .stdout(Stdio::null())
        .spawn()
        .context(|| "cannot start a process to receive the memory")?;
    let received = receive(&ours);
    _ = child.kill().and_then(|()| child.wait());
    match received {
        Ok((_, Some(memory))) => Ok(memory),
        Ok((report, None)) => Err(serde_json::from_slice(&report).unwrap_or(Error::io("the receiving process died"))),
        Err(error) if error.errno == Errno::AGAIN => {
            Err(Error::new(Errno::TIMEDOUT, format!("no descriptor came within {TIME_LIMIT:?}")))
        }
        Err(error) => Err(error),
    }
}

/// The child's side.
pub fn run_receiver(socket: &Path) -> ExitCode {
    // The signal fires when the parent *thread* ends. That thread waits for this process, so it ends first only if the
    // daemon dies.
    _ = rustix::process::set_parent_process_death_signal(Some(rustix::process::Signal::KILL));
    let sent = match take_from_client(socket) {
        Ok(memory) => send(b"ok", Some(&memory)),
        Err(error) => send(&serde_json::to_vec(&error).unwrap_or_default(), None),
    };
    sent.map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

fn take_from_client(socket: &Path) -> Result<OwnedFd> {
    let mut token = Vec::new();
    std::io::stdin().read_to_end(&mut token)?;
    // Connect by a relative name, since the path of a socket has at most 107 bytes.
    let (directory, name) = socket.parent().zip(socket.file_name()).ok_or(Errno::INVAL)?;
    let connected = std::env::set_current_dir(directory).and_then(|()| UnixStream::connect(name));
    let mut client = connected.context(|| "the daemon cannot connect to the socket")?;
    client.write_all(&token)?;
    let memory = receive(&client)?.1.ok_or_else(|| Error::invalid("no descriptor came through the socket"))?;
    seals_of(&memory).map(|_| memory)
}

fn receive(stream: &UnixStream) -> Result<(Vec<u8>, Option<OwnedFd>)> {
    let (mut bytes, mut space) = (vec![0; 4096], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let mut attempt =
        || net::recvmsg(stream, &mut [IoSliceMut::new(&mut bytes)], &mut ancillary, RecvFlags::CMSG_CLOEXEC);
    let count = rustix::io::retry_on_intr(&mut attempt)?.bytes;
    bytes.truncate(count);
    let descriptor = ancillary.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut descriptors) => descriptors.next(),
        _ => None,
    });
    Ok((bytes, descriptor))
}

/// Sends to the daemon, over the socket that is standard input.
fn send(bytes: &[u8], memory: Option<&OwnedFd>) -> Result<()> {
    let descriptors: Vec<_> = memory.iter().map(AsFd::as_fd).collect();
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    if memory.is_some() {
        ancillary.push(SendAncillaryMessage::ScmRights(&descriptors));
    }
    Ok(net::sendmsg(std::io::stdin(), &[IoSlice::new(bytes)], &mut ancillary, SendFlags::empty()).map(drop)?)
}
