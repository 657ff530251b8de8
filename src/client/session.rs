//! A session on a live mount's control file.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::path::Path;

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::text::{quoted, unquote};
use crate::volume::SPECIAL_DIRECTORY;

pub struct ControlClient(BufReader<File>);

impl AsFd for ControlClient {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.get_ref().as_fd()
    }
}

impl ControlClient {
    pub fn open(mountpoint: &Path) -> Result<Self> {
        let path = mountpoint.join(SPECIAL_DIRECTORY).join("control");
        let file =
            File::options().read(true).write(true).open(&path).context(|| format!("cannot open {}", quoted(&path)))?;
        Ok(Self(BufReader::new(file)))
    }

    /// Sends one command. A refusal comes with its reason from [`Self::receive`].
    pub fn send(&mut self, line: &[u8]) -> Result<()> {
        match self.0.get_mut().write(&[line, b"\n"].concat()).map_err(Error::from) {
            Err(error) if matches!(error.errno, Errno::NOTCONN | Errno::CONNABORTED) => {
                Err(error.while_doing("the daemon is gone"))
            }
            _ => Ok(()),
        }
    }

    /// Waits for the next reply, and gives its `key=value` fields.
    pub fn receive(&mut self) -> Result<String> {
        let mut line = String::new();
        self.0.read_line(&mut line).context(|| "the daemon is gone")?;
        let mut parts = line.trim_end().splitn(3, ' ');
        let (status, fields) = (parts.next(), parts.nth(1).unwrap_or_default());
        if status == Some("ok") {
            return Ok(fields.into());
        }
        let errno =
            field(fields, "errno").and_then(|number| number.parse().ok()).map_or(Errno::IO, Errno::from_raw_os_error);
        let (message, _) = unquote(fields.split_once("message=\"").map_or("\"", |(_, rest)| rest).as_bytes())?;
        Err(Error::new(errno, String::from_utf8_lossy(&message)))
    }

    pub fn call(&mut self, line: &[u8]) -> Result<String> {
        self.send(line)?;
        self.receive()
    }
}

/// The value of a reply's field that needs no quotes.
pub fn field<'a>(fields: &'a str, key: &str) -> Option<&'a str> {
    fields.split(' ').find_map(|pair| pair.strip_prefix(key)?.strip_prefix('='))
}
