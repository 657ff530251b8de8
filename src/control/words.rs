//! Splits a line into a verb, `key=value` options and one operand.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::base::error::{Error, Result};
use crate::base::size::parse_size;
use crate::base::text::{escaped, unquote};

/// Words that start with one of these and `=` are options. Anything else belongs to the operand.
const KEYS: [&str; 14] = [
    "ticket", "buffer", "at", "offset", "length", "fd", "device", "handle", "kind", "priority", "version", "block",
    "depth", "refill",
];

#[derive(Debug, Default)]
pub struct Words {
    pub verb: String,
    options: BTreeMap<&'static str, String>,
    operand: Option<Vec<u8>>,
}

pub fn shown(bytes: &[u8]) -> String {
    let start = &bytes[..bytes.len().min(200)];
    format!("'{}'", escaped(OsStr::from_bytes(start)))
}

/// `None` for a blank line or a comment.
pub fn significant(line: &[u8]) -> Option<&[u8]> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line).trim_ascii();
    (!line.is_empty() && !line.starts_with(b"#")).then_some(line)
}

fn split_word(text: &[u8]) -> (&[u8], &[u8]) {
    text.split_at(text.iter().position(u8::is_ascii_whitespace).unwrap_or(text.len()))
}

impl Words {
    /// Gives what was understood even on failure, so that the refusal can carry the client's ticket.
    pub fn split(line: &[u8]) -> (Self, Result<()>) {
        let (verb, rest) = split_word(line);
        let mut words = Self { verb: String::from_utf8_lossy(verb).to_lowercase(), ..Self::default() };
        let outcome = words.read(rest);
        (words, outcome)
    }

    fn read(&mut self, mut rest: &[u8]) -> Result<()> {
        // Bare words in a row are one operand, with the spaces between them.
        let mut continues_operand = false;
        while !rest.trim_ascii_start().is_empty() {
            let (space, text) = rest.split_at(rest.len() - rest.trim_ascii_start().len());
            let (word, after) = split_word(text);
            rest = after;
            let key = word
                .iter()
                .position(|&byte| byte == b'=')
                .and_then(|end| KEYS.into_iter().find(|key| key.as_bytes().eq_ignore_ascii_case(&word[..end])));
            match (key, &mut self.operand) {
                (Some(key), _) => {
                    if self.options.insert(key, String::from_utf8_lossy(&word[key.len() + 1..]).into()).is_some() {
                        return Err(Error::invalid(format!("{key}= is given twice")));
                    }
                    continues_operand = false;
                }
                (None, Some(operand)) if continues_operand => operand.extend([space, word].concat()),
                (None, Some(_)) => {
                    return Err(Error::invalid(format!("{} is neither an option nor part of the path", shown(word))));
                }
                (None, None) if word[0] == b'"' => {
                    let operand;
                    (operand, rest) = unquote(&text[1..])?;
                    self.operand = Some(operand);
                }
                (None, None) => (self.operand, continues_operand) = (Some(word.into()), true),
            }
        }
        Ok(())
    }

    pub fn option<T>(&mut self, key: &str, parse: impl FnOnce(&str) -> Result<T, String>) -> Result<Option<T>> {
        let parsed = self.options.remove(key).map(|text| parse(&text));
        parsed.transpose().map_err(|why| Error::invalid(format!("{key}=: {why:.300}")))
    }

    pub fn size(&mut self, key: &str) -> Result<Option<u64>> {
        self.option(key, parse_size)
    }

    pub fn number<T: std::str::FromStr>(&mut self, key: &str) -> Result<Option<T>> {
        self.option(key, |text| text.parse().map_err(|_| format!("{text:?} is not a whole number in range")))
    }

    pub fn needs<T>(&self, what: &str, value: Option<T>) -> Result<T> {
        value.ok_or_else(|| Error::invalid(format!("{} needs {what}", self.verb)))
    }

    pub fn operand(&mut self) -> Option<Vec<u8>> {
        self.operand.take()
    }

    /// Refuses whatever was not taken.
    pub fn finish(self) -> Result<()> {
        match (self.options.keys().next(), &self.operand) {
            (Some(key), _) => Err(Error::invalid(format!("{} takes no {key}=", self.verb))),
            (_, Some(operand)) => Err(Error::invalid(format!("{} does not take {}", self.verb, shown(operand)))),
            _ => Ok(()),
        }
    }
}
