//! The one line that answers each command.

use std::fmt::{Display, Write};

use futures::FutureExt;
use futures::future::BoxFuture;

use crate::base::error::{Error, Result};
use crate::base::text::quoted;

/// In characters.
const LONGEST_MESSAGE: usize = 600;

#[derive(Default)]
pub struct Fields(String);

impl Fields {
    pub fn with(mut self, key: &str, value: impl Display) -> Self {
        let value = value.to_string();
        let is_plain =
            !value.is_empty() && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.,".contains(&byte));
        _ = write!(self.0, " {key}={}", if is_plain { value } else { quoted(value) });
        self
    }

    /// For text that is already escaped, as paths in the stats are.
    pub fn with_escaped(mut self, key: &str, text: &str) -> Self {
        _ = write!(self.0, " {key}=\"{text}\"");
        self
    }

    pub fn with_message(mut self, error: &Error) -> Self {
        _ = write!(self.0, " message={}", quoted(shortened(error.to_string())));
        self
    }
}

pub enum Started {
    Done(Fields),
    Running(BoxFuture<'static, Result<Fields>>),
}

pub fn later(work: impl Future<Output = Result<Fields>> + Send + 'static) -> Result<Started> {
    Ok(Started::Running(work.boxed()))
}

pub fn line(ticket: u64, outcome: &Result<Fields>) -> String {
    match outcome {
        Ok(fields) => format!("ok {ticket}{}", fields.0),
        Err(error) => {
            format!(
                "error {ticket}{}",
                Fields::default().with("errno", error.errno.raw_os_error()).with_message(error).0
            )
        }
    }
}

/// Cuts out the middle of a long message, since that is a path, and the cause comes last.
fn shortened(message: String) -> String {
    let letters: Vec<char> = message.chars().collect();
    match letters.len().checked_sub(LONGEST_MESSAGE / 2) {
        Some(tail) if letters.len() > LONGEST_MESSAGE => {
            letters[..LONGEST_MESSAGE / 2 - 1].iter().chain(&['…']).chain(&letters[tail..]).collect()
        }
        _ => message,
    }
}
