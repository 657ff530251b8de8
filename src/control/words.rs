//! Splits a line into a verb, `key=value` options and one operand.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use crate::base::error::{Error, Result};
use crate::base::size::parse_size;
use crate::base::text::{escaped, unquote};

/// Words that start with one of these and `=` are options. Anything else belongs to the operand.
pub const KEYS: [&str; 15] = [
    "ticket", "buffer", "at", "offset", "length", "fd", "device", "handle", "kind", "priority", "version", "block",
    "depth", "refill", "prefer",
];
/// An option of `expendable` alone. To other commands it stays part of a path.
const LIMIT_KEY: &str = "limit";
const SIZE_KEYS: [&str; 5] = ["at", "offset", "length", "block", LIMIT_KEY];

#[derive(Debug, Default)]
pub struct Words {
    pub verb: String,
    options: BTreeMap<&'static str, String>,
    operand: Option<Vec<u8>>,
    pub is_quoted: bool,
    /// The word before the operand is a size with no unit.
    pub follows_a_number: bool,
}

pub fn is_size_unit(word: &[u8]) -> bool {
    word.first().is_some_and(|letter| b"KMGTP".contains(&letter.to_ascii_uppercase()))
        && parse_size(&format!("1{}", String::from_utf8_lossy(word))).is_ok()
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
        let mut size_without_unit = None;
        while !rest.trim_ascii_start().is_empty() {
            let (space, text) = rest.split_at(rest.len() - rest.trim_ascii_start().len());
            let (word, after) = split_word(text);
            rest = after;
            let mut keys = KEYS.into_iter().chain((self.verb == "expendable").then_some(LIMIT_KEY));
            let key = word
                .iter()
                .position(|&byte| byte == b'=')
                .and_then(|end| keys.find(|key| key.as_bytes().eq_ignore_ascii_case(&word[..end])));
            let open_size = size_without_unit.take();
            match (key, &mut self.operand) {
                (Some(key), _) => {
                    if self.options.insert(key, String::from_utf8_lossy(&word[key.len() + 1..]).into()).is_some() {
                        return Err(Error::invalid(format!("{key}= is given twice")));
                    }
                    continues_operand = false;
                    size_without_unit =
                        Some(key).filter(|key| SIZE_KEYS.contains(key) && word.last().is_some_and(u8::is_ascii_digit));
                }
                (None, Some(operand)) if continues_operand => operand.extend([space, word].concat()),
                (None, Some(_)) if word[0] == b'#' => break,
                (None, Some(_)) => {
                    let size = open_size.filter(|_| is_size_unit(word)).and_then(|key| self.options.get_mut(key));
                    let refusal =
                        || Error::invalid(format!("{} is neither an option nor part of the path", shown(word)));
                    size.ok_or_else(refusal)?.push_str(&String::from_utf8_lossy(word));
                }
                (None, None) if word[0] == b'"' => {
                    let operand;
                    (operand, rest) = unquote(&text[1..])?;
                    (self.operand, self.is_quoted) = (Some(operand), true);
                }
                (None, None) => {
                    (self.operand, self.follows_a_number) = (Some(word.into()), open_size.is_some());
                    continues_operand = true;
                }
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

    pub fn has_operand(&self) -> bool {
        self.operand.is_some()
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
