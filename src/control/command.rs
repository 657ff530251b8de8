//! The commands of docs/control.md.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::fallbacks::Fallback;
use super::file_handles::FileHandleName;
use super::typos::{has_swallowed_a_limit, suspected_typo};
use super::words::{Words, shown};
use crate::base::error::{Errno, Error, Result};
use crate::base::ranges::Span;
use crate::base::text::{from_hex, quoted};
use crate::engine::PAGE;
use crate::gpu::Preference;
use crate::policy::Priority;
use crate::volume::{Chunking, Direction, Hint, Label, Limit};

pub const PROTOCOL_VERSION: u32 = 1;
const LONGEST_PATH: usize = 4096;
const LONGEST_NAME: usize = 64;
const VERBS: &str = "prefetch, evict, flush, pin, unpin, sync, expendable, unexpendable, read, write, publish, batch, \
                     end, register, register-socket, register-gpu, unregister, gpu-info, gpu-route, step, stage, \
                     label, plan, unplan, fallback, join, leave and hello";

#[derive(Debug, PartialEq)]
pub struct GivenPath {
    pub path: PathBuf,
    /// If the path looks mistyped, the reason. It is then refused unless it exists.
    pub typo: Option<String>,
}

#[derive(Debug, PartialEq)]
pub enum Target {
    Path(GivenPath),
    Open(OpenTarget),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OpenTarget {
    /// A descriptor of the calling process.
    Descriptor(u32),
    Handle(FileHandleName),
}

impl std::fmt::Display for OpenTarget {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Descriptor(number) => write!(f, "descriptor {number}"),
            Self::Handle(_) => f.write_str("the handle's file"),
        }
    }
}

impl Target {
    /// What the paths below a directory begin with.
    pub fn path(&self) -> PathBuf {
        match self {
            Self::Path(given) if given.path != Path::new(".") => given.path.clone(),
            _ => PathBuf::new(),
        }
    }

    /// As the client named it. The file may have other paths, which are not the client's to know.
    pub fn describe(&self) -> String {
        match self {
            Self::Path(given) => quoted(&given.path),
            Self::Open(open) => open.to_string(),
        }
    }
}

#[derive(Debug, PartialEq)]
pub struct Transfer {
    pub direction: Direction,
    pub target: Target,
    pub buffer: u64,
    pub at: u64,
    pub offset: u64,
    pub length: Option<u64>,
    pub chunking: Chunking,
    /// It writes a new file, which gets its name once it is whole.
    pub publishes: bool,
}

impl Transfer {
    /// A batch opens its files in any order, after the caller's write has returned. So it takes no descriptors, which
    /// may be closed by then, and no plain writes, whose order matters.
    pub fn fits_a_batch(&self) -> bool {
        matches!(self.target, Target::Path(_)) && (self.publishes || !self.direction.is_write())
    }
}

#[derive(Debug, PartialEq)]
pub enum Command {
    Hello { mountpoint: Option<PathBuf> },
    Register { descriptor: u32 },
    RegisterSocket { name: OsString, token: Vec<u8> },
    RegisterGpu { device: [u8; 16], handle: [u8; 64] },
    Unregister { buffer: u64 },
    GpuInfo { device: [u8; 16] },
    GpuRoute { device: [u8; 16], preference: Preference },
    Transfer(Transfer),
    Batch,
    End,
    Expendable { path: GivenPath, limit: Limit },
    ListExpendable,
    Unexpendable(GivenPath),
    Hint { hint: Hint, target: Target, span: Span },
    Step(Option<u64>),
    Stage(String),
    Label { path: GivenPath, label: Label },
    Plan(GivenPath),
    Unplan,
    Sync,
    Fallback(Fallback),
    Join,
    Leave,
}

/// Gives the ticket that the line asks for, if any, beside the command.
pub fn parse(line: &[u8]) -> (Option<u64>, Result<Command>) {
    let (mut words, split) = Words::split(line);
    let ticket = words.number("ticket");
    let command = ticket.clone().and(split).and_then(|()| command(&mut words));
    (ticket.ok().flatten(), command.and_then(|command| words.finish().map(|()| command)))
}

fn command(words: &mut Words) -> Result<Command> {
    let hint = |words: &mut Words, hint| {
        let (offset, length) = (words.size("offset")?.unwrap_or(0), words.size("length")?);
        Ok(Command::Hint {
            hint,
            target: target(words)?,
            span: offset..length.map_or(u64::MAX, |length| offset + length),
        })
    };
    match words.verb.as_str() {
        "hello" => match words.number("version")? {
            None | Some(PROTOCOL_VERSION) => Ok(Command::Hello { mountpoint: mountpoint(words)? }),
            Some(other) => Err(Error::new(
                Errno::PROTONOSUPPORT,
                format!("this daemon speaks version {PROTOCOL_VERSION}, not {other}"),
            )),
        },
        "register" => Ok(Command::Register { descriptor: required_number(words, "fd")? }),
        "register-socket" => {
            let given = words.operand().unwrap_or_default();
            match given.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty()).collect::<Vec<_>>()[..] {
                [name, token] if token.len() <= LONGEST_NAME => {
                    Ok(Command::RegisterSocket { name: OsString::from_vec(name.into()), token: token.into() })
                }
                _ => Err(Error::invalid(format!(
                    "register-socket needs a name, and a token of at most {LONGEST_NAME} bytes"
                ))),
            }
        }
        "fallback" => Ok(Command::Fallback(Fallback::named(&words.operand().unwrap_or_default())?)),
        "register-gpu" => {
            let handle = words
                .option("handle", |text| from_hex(text.as_bytes()).ok_or("an IPC handle is 128 hex digits".into()))?;
            Ok(Command::RegisterGpu { device: device(words)?, handle: words.needs("handle=", handle)? })
        }
        "unregister" => Ok(Command::Unregister { buffer: required_number(words, "buffer")? }),
        "gpu-info" => Ok(Command::GpuInfo { device: device(words)? }),
        "gpu-route" => Ok(Command::GpuRoute {
            device: device(words)?,
            preference: words.option("prefer", preference)?.unwrap_or(Preference::Checksums),
        }),
        "read" | "write" => Ok(Command::Transfer(Transfer {
            direction: if words.verb == "write" { Direction::Write } else { Direction::Read },
            buffer: required_number(words, "buffer")?,
            target: target(words)?,
            at: words.size("at")?.unwrap_or(0),
            offset: words.size("offset")?.unwrap_or(0),
            length: words.size("length")?,
            chunking: chunking(words)?,
            publishes: false,
        })),
        "publish" => Ok(Command::Transfer(Transfer {
            direction: Direction::Write,
            buffer: required_number(words, "buffer")?,
            target: Target::Path(path(words)?),
            at: words.size("at")?.unwrap_or(0),
            offset: 0,
            length: words.size("length")?,
            chunking: chunking(words)?,
            publishes: true,
        })),
        "batch" => Ok(Command::Batch),
        "end" => Ok(Command::End),
        "expendable" => match words.option("limit", str::parse)? {
            None if !words.has_operand() => Ok(Command::ListExpendable),
            limit => {
                Ok(Command::Expendable { path: expendable_path(words)?, limit: limit.unwrap_or(Limit::Unchanged) })
            }
        },
        "unexpendable" => Ok(Command::Unexpendable(path(words)?)),
        "prefetch" => hint(words, Hint::Prefetch),
        "evict" => hint(words, Hint::Evict),
        "flush" => hint(words, Hint::Flush),
        "pin" => hint(words, Hint::Pin),
        "unpin" => hint(words, Hint::Unpin),
        "step" => {
            let number = |text: Vec<u8>| {
                let number = str::from_utf8(&text).ok().and_then(|text| text.parse().ok());
                number.ok_or_else(|| Error::invalid(format!("{} is not a step number", shown(&text))))
            };
            Ok(Command::Step(words.operand().map(number).transpose()?))
        }
        "stage" => {
            let given = words.operand();
            let given = words.needs("a name", given)?;
            if !words.is_quoted
                && given.iter().any(|byte| b"#='".contains(byte))
                && let Some(typo) = suspected_typo(&given, words.follows_a_number)
            {
                return Err(Error::invalid(format!("{typo} (or put the name in double quotes)")));
            }
            Ok(Command::Stage(name(&String::from_utf8_lossy(&given)).map_err(Error::invalid)?))
        }
        "label" => {
            let kind = words.option("kind", |text| name(&text.to_lowercase()))?.map(Into::into);
            Ok(Command::Label {
                label: Label { kind, priority: words.option("priority", priority)? },
                path: path(words)?,
            })
        }
        "plan" => Ok(Command::Plan(path(words)?)),
        "sync" => Ok(Command::Sync),
        "join" => Ok(Command::Join),
        "leave" => Ok(Command::Leave),
        "unplan" => Ok(Command::Unplan),
        other => Err(Error::invalid(format!("{} is not a command; there are {VERBS}", shown(other.as_bytes())))),
    }
}

fn required_number<T: std::str::FromStr>(words: &mut Words, key: &str) -> Result<T> {
    let number = words.number(key)?;
    words.needs(&format!("{key}="), number)
}

fn chunking(words: &mut Words) -> Result<Chunking> {
    let usual = Chunking::default();
    let refill = |text: &str| match text.to_lowercase().as_str() {
        "block" => Ok(false),
        "batch" => Ok(true),
        _ => Err(format!("{text:?} is neither block nor batch")),
    };
    let chunking = Chunking {
        block: words.size("block")?.unwrap_or(usual.block),
        depth: words.number("depth")?.unwrap_or(usual.depth),
        in_batches: words.option("refill", refill)?.unwrap_or(usual.in_batches),
    };
    if chunking.block == 0 || !chunking.block.is_multiple_of(PAGE) || !(1..=4096).contains(&chunking.depth) {
        return Err(Error::invalid("block= is a multiple of 4K, and depth= is from 1 to 4096"));
    }
    Ok(chunking)
}

fn device(words: &mut Words) -> Result<[u8; 16]> {
    let uuid = words.option("device", |text| {
        let digits = text.to_lowercase().replace('-', "");
        let digits = digits.strip_prefix("gpu").or(digits.strip_prefix("mig")).unwrap_or(&digits);
        from_hex(digits.as_bytes()).ok_or("a device is named by its UUID, as `nvidia-smi -L` prints it".into())
    })?;
    words.needs("device=", uuid)
}

fn name(text: &str) -> Result<String, String> {
    let fits = (1..=LONGEST_NAME).contains(&text.len());
    fits.then(|| text.into()).ok_or_else(|| format!("a name has 1 to {LONGEST_NAME} bytes"))
}

fn preference(text: &str) -> Result<Preference, String> {
    match text.to_lowercase().as_str() {
        "checksums" => Ok(Preference::Checksums),
        "gpudirect" => Ok(Preference::Gpudirect),
        _ => Err(format!("{text:?} is neither checksums nor gpudirect")),
    }
}

fn priority(text: &str) -> Result<Priority, String> {
    match text.to_lowercase().as_str() {
        "low" => Ok(Priority::Low),
        "normal" => Ok(Priority::Normal),
        "high" => Ok(Priority::High),
        _ => Err(format!("{text:?} is not low, normal or high")),
    }
}

pub fn path(words: &mut Words) -> Result<GivenPath> {
    let operand = words.operand().filter(|path| !path.is_empty());
    match words.needs("a path", operand)? {
        path if path.len() >= LONGEST_PATH => Err(Error::new(Errno::NAMETOOLONG, "a path has at most 4095 bytes")),
        path if path.contains(&0) => Err(Error::invalid("a path cannot hold a zero byte")),
        path => {
            let typo = if words.is_quoted { None } else { suspected_typo(&path, words.follows_a_number) };
            Ok(GivenPath { path: OsString::from_vec(path).into(), typo })
        }
    }
}

fn expendable_path(words: &mut Words) -> Result<GivenPath> {
    let GivenPath { path, typo } = path(words)?;
    let is_doubtful = !words.is_quoted && has_swallowed_a_limit(&path.to_string_lossy());
    let forms = "the forms are `expendable kv limit=2T`, `unexpendable kv`, and `expendable` alone for a list";
    Ok(GivenPath { path, typo: typo.or_else(|| is_doubtful.then(|| forms.into())) })
}

fn mountpoint(words: &mut Words) -> Result<Option<PathBuf>> {
    match words.operand() {
        Some(path) if !path.starts_with(b"/") || path.len() >= LONGEST_PATH => {
            Err(Error::invalid(format!("hello does not take {}, only an absolute path", shown(&path))))
        }
        path => Ok(path.map(|path| OsString::from_vec(path).into())),
    }
}

fn target(words: &mut Words) -> Result<Target> {
    if let Some(number) = words.number("fd")? {
        return Ok(Target::Open(OpenTarget::Descriptor(number)));
    }
    let handle =
        words.option("handle", |text| from_hex(text.as_bytes()).ok_or("a file's handle is 32 hex digits".into()))?;
    handle.map_or_else(|| path(words).map(Target::Path), |name| Ok(Target::Open(OpenTarget::Handle(name))))
}

#[cfg(test)]
#[path = "../../tests/unit/parser.rs"]
mod tests;
