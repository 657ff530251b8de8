//! `spillfs ctl`

use std::ffi::{OsStr, OsString};
use std::io::BufRead;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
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

/// Its reply would come only after lines that wait for that reply.
fn begins_batch(line: &[u8]) -> bool {
    line.split(u8::is_ascii_whitespace).next().is_some_and(|verb| verb.eq_ignore_ascii_case(b"batch"))
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let mountpoint = mountpoint::served(&arguments.mountpoint)?;
    let mut client = ControlClient::open(&mountpoint)?;
    // For absolute paths. An earlier release's daemon refuses it.
    _ = client.call(format!("hello {}", quoted(&mountpoint)).as_bytes());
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
            Some(line) if line.len() > LONGEST_LINE => {
                Err(Error::invalid(format!("a line has at most {LONGEST_LINE} bytes")))
            }
            Some(line) if begins_batch(line) => {
                Err(Error::invalid("a batch needs a program's own session and buffers"))
            }
            Some(line) => client.call(line),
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
