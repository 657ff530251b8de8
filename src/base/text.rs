//! File names may hold any byte; logs, JSON and replies may not.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use super::error::{Error, Result};

/// The name on one line of valid UTF-8, with backslash escapes that the control file reads back.
pub fn escaped(name: impl AsRef<OsStr>) -> String {
    let mut text = String::new();
    let hex = |text: &mut String, bytes: &[u8]| text.extend(bytes.iter().map(|byte| format!("\\x{byte:02x}")));
    for chunk in name.as_ref().as_bytes().utf8_chunks() {
        for letter in chunk.valid().chars() {
            match letter {
                '"' | '\\' => text.extend(['\\', letter]),
                _ if letter.is_control() => hex(&mut text, letter.encode_utf8(&mut [0; 4]).as_bytes()),
                _ => text.push(letter),
            }
        }
        hex(&mut text, chunk.invalid());
    }
    text
}

pub fn quoted(name: impl AsRef<OsStr>) -> String {
    format!("\"{}\"", escaped(name))
}

/// Undoes [`escaped`].
pub fn unescaped(text: &str) -> Result<OsString> {
    Ok(OsString::from_vec(unquote(format!("{text}\"").as_bytes())?.0))
}

/// Reads up to the closing quote, and gives what follows it too.
pub fn unquote(mut text: &[u8]) -> Result<(Vec<u8>, &[u8])> {
    let bad_escape = || Error::invalid(r#"inside quotes, a backslash starts \\, \", \n, \r, \t or \xHH"#);
    let mut bytes = Vec::new();
    loop {
        let (byte, rest) = match text {
            [] => return Err(Error::invalid("a quote is not closed")),
            [b'"', rest @ ..] => return Ok((bytes, rest)),
            [b'\\', byte @ (b'\\' | b'"'), rest @ ..] => (*byte, rest),
            [b'\\', b'n', rest @ ..] => (b'\n', rest),
            [b'\\', b'r', rest @ ..] => (b'\r', rest),
            [b'\\', b't', rest @ ..] => (b'\t', rest),
            [b'\\', b'x', high, low, rest @ ..] => (from_hex::<1>(&[*high, *low]).ok_or_else(bad_escape)?[0], rest),
            [b'\\', ..] => return Err(bad_escape()),
            [byte, rest @ ..] => (*byte, rest),
        };
        bytes.push(byte);
        text = rest;
    }
}

pub fn from_hex<const N: usize>(digits: &[u8]) -> Option<[u8; N]> {
    hex::decode(digits).ok()?.try_into().ok()
}

/// Bytes that another user cannot guess. At most 256.
pub fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty())?;
    Ok(bytes)
}

pub fn random_name() -> Result<String> {
    random_bytes::<12>().map(hex::encode)
}

/// FNV-1a: a hash that stays the same from one release to the next.
pub fn stable_hash(name: impl AsRef<OsStr>) -> u64 {
    let step = |hash: u64, byte: &u8| (hash ^ u64::from(*byte)).wrapping_mul(0x100_0000_01b3);
    name.as_ref().as_bytes().iter().fold(0xcbf2_9ce4_8422_2325, step)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hostile_names_stay_on_one_line() {
        assert_eq!(quoted(OsStr::from_bytes(b"a b\n\"\\\xff\x1b\xc3\xa9")), r#""a b\x0a\"\\\xff\x1bé""#);
    }

    #[test]
    fn the_hash_is_fnv_1a() {
        assert_eq!(stable_hash("a"), 0xaf63_dc4c_8601_ec8c);
    }
}
