//! An error has an errno, for the client program, and a message, for the user.

use std::{fmt, io};

pub use rustix::io::Errno;
use serde::{Deserialize, Serialize};

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "(i32, String)", into = "(i32, String)")]
pub struct Error {
    pub errno: Errno,
    /// Empty when the errno says it all.
    cause: String,
}

impl Error {
    pub fn new(errno: Errno, cause: impl Into<String>) -> Self {
        Self { errno, cause: cause.into() }
    }

    pub fn invalid(cause: impl Into<String>) -> Self {
        Self::new(Errno::INVAL, cause)
    }

    pub fn io(cause: impl Into<String>) -> Self {
        Self::new(Errno::IO, cause)
    }

    pub fn while_doing(self, what: impl fmt::Display) -> Self {
        Self::new(self.errno, format!("{what}: {self}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if !self.cause.is_empty() {
            return f.write_str(&self.cause);
        }
        let text = io::Error::from(self.errno).to_string();
        f.write_str(text.split(" (os error").next().unwrap_or(&text))
    }
}

impl std::error::Error for Error {}

impl From<Errno> for Error {
    fn from(errno: Errno) -> Self {
        Self::new(errno, "")
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Errno::from_io_error(&error).map_or_else(|| Self::io(error.to_string()), Self::from)
    }
}

impl From<Error> for (i32, String) {
    fn from(error: Error) -> Self {
        (error.errno.raw_os_error(), error.cause)
    }
}

impl From<(i32, String)> for Error {
    fn from((number, cause): (i32, String)) -> Self {
        Self::new(errno_or_io(number.into()), cause)
    }
}

/// Numbers from a driver or another process may be anything, and `Errno` holds only real ones.
pub fn errno_or_io(number: i64) -> Errno {
    if (1..4096).contains(&number) { Errno::from_raw_os_error(number as i32) } else { Errno::IO }
}

pub trait Context<T> {
    /// Puts what was being done in front of the cause.
    fn context<D: fmt::Display>(self, what: impl FnOnce() -> D) -> Result<T>;
}

impl<T, E: Into<Error>> Context<T> for Result<T, E> {
    fn context<D: fmt::Display>(self, what: impl FnOnce() -> D) -> Result<T> {
        self.map_err(|error| error.into().while_doing(what()))
    }
}

/// Turns "no such file" into `None`.
pub fn if_exists<T>(result: Result<T, impl Into<Error>>) -> Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.errno == Errno::NOENT => Ok(None),
        other => other.map(Some),
    }
}
