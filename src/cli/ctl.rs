//! `spillfs ctl`

use std::ffi::{OsStr, OsString};
use std::io::BufRead;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use crate::base::error::{Error, Result};
use crate::base::terminal::{complain, say};
use crate::base::text::quoted;
use crate::client::{ControlClient, mountpoint};
use crate::control::{LONGEST_LINE, significant};

#[derive(clap::Args)]
#[command(after_help = "Examples:\n  spillfs ctl /mnt/spill prefetch layers/12.swp\n  \
                        spillfs ctl /mnt/spill pin 'a b.swp' length=64M\n  spillfs ctl /mnt/spill flush .\n  \
                        spillfs ctl /mnt/spill expendable kv limit=2T")]
pub struct Arguments {
    mountpoint: PathBuf,

    /// A command and its arguments; without one, commands are read from standard input
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    command: Vec<OsString>,
}

/// An argument that the shell kept whole stays whole.
fn word(argument: &OsStr) -> Vec<u8> {
    let is_plain = !argument.is_empty() && argument.as_bytes().iter().all(|&byte| byte > b' ' && byte != b'"');
    if is_plain { argument.as_bytes().into() } else { quoted(argument).into() }
}

fn check(line: &[u8], mountpoint: &Path, is_given_as_such: bool) -> Result<()> {
    let mut words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let cause = match words.next().unwrap_or_default().to_ascii_lowercase().as_slice() {
        _ if line.len() > LONGEST_LINE => format!("a line has at most {LONGEST_LINE} bytes"),
        // `ctl` waits for each line's reply before it sends the next, and a batch is answered only after its `end`.
        b"batch" => "a batch needs a program's own session and buffers".into(),
        // Paths start at the mountpoint. A user who gave a subdirectory, and meant it by `.`, would make the whole
        // volume expendable.
        b"expendable" | b"unexpendable" if !is_given_as_such && words.next().is_some() => {
            format!("paths start at the mountpoint, so give {} itself, and the directory's path", quoted(mountpoint))
        }
        _ => return Ok(()),
    };
    Err(Error::invalid(cause))
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mountpoint = mountpoint::served(&arguments.mountpoint)?;
    let is_given_as_such = mountpoint::resolved(&arguments.mountpoint)? == mountpoint;
    let mut client = ControlClient::open(&mountpoint)?;
    // Tells the daemon where the mount is, so that absolute paths work.
    client.call(format!("hello {}", quoted(&mountpoint)).as_bytes())?;
    let lines: Box<dyn Iterator<Item = std::io::Result<Vec<u8>>>> = match arguments.command.as_slice() {
        [] => Box::new(std::io::stdin().lock().split(b'\n')),
        [text] => Box::new(text.as_bytes().split(|&byte| byte == b'\n').map(|line| Ok(line.into()))),
        words => {
            Box::new(std::iter::once(Ok(words.iter().map(|argument| word(argument)).collect::<Vec<_>>().join(&b' '))))
        }
    };
    let mut code = ExitCode::SUCCESS;
    for line in lines {
        let outcome = match significant(&line?) {
            None => continue,
            Some(line) => check(line, &mountpoint, is_given_as_such).and_then(|()| client.call(line)),
        };
        match outcome {
            Ok(fields) => say(format!("ok {fields}").trim_end()),
            Err(error) => {
                complain(error);
                code = ExitCode::FAILURE;
            }
        }
    }
    Ok(code)
}
