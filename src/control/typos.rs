//! Spots a bare path that more likely includes a mistyped option or a comment.

use super::words::{KEYS, is_size_unit, shown};
use crate::base::size::parse_size;
use crate::volume::Limit;

fn is_among(word: &str, known: &[&str]) -> bool {
    known.iter().any(|known| word.eq_ignore_ascii_case(known))
}

fn is_unit(word: &str) -> bool {
    is_size_unit(word.as_bytes()) || word.to_lowercase().trim_end_matches('s').ends_with("byte")
}

/// The key that `word` is, or is a misspelling of.
fn key_like(word: &str) -> Option<&'static str> {
    let word = word.trim_start_matches('-').to_lowercase();
    let is_close = |key: &&str| {
        (word.len() > 2 && key.starts_with(&word)) || strsim::damerau_levenshtein(&word, key) <= key.len() / 3
    };
    KEYS.into_iter().find(|key| *key == word).or_else(|| KEYS.into_iter().find(is_close))
}

/// Whether the name of an expendable directory seems to include a mistyped limit. Such a directory would otherwise be
/// made, with no limit.
pub fn has_swallowed_a_limit(name: &str) -> bool {
    let is_limit = |word: &&str| {
        is_among(word, &["limit", "off", "list"]) || word.contains(char::is_alphabetic) && word.parse::<Limit>().is_ok()
    };
    let words: Vec<&str> = name.split([' ', ':', ',', '=']).collect();
    words.iter().skip(usize::from(words.len() > 1)).any(is_limit)
}

/// Why `operand` is doubtful. `follows_a_number` if the word before it is a size with no unit.
pub fn suspected_typo(operand: &[u8], follows_a_number: bool) -> Option<String> {
    let text = String::from_utf8_lossy(operand);
    let words: Vec<&str> = text.split_whitespace().collect();
    let (first, last, is_phrase) = (*words.first()?, *words.last()?, words.len() > 1);
    let as_option = |(index, word): (usize, &&str)| {
        let (name, value) = word.split_once(['=', ':']).map_or((*word, None), |(name, value)| (name, Some(value)));
        if word.contains('/') {
            return None;
        }
        let key = key_like(name.rsplit([',', ';']).next()?);
        let is_spelled_out = key.is_some_and(|key| name.eq_ignore_ascii_case(key)) || name.starts_with('-');
        let is_doubtful = match value {
            Some(_) => {
                key.is_some() || (word.contains('=') && (is_phrase || is_among(name, &["path", "file", "name"])))
            }
            None => is_spelled_out && (index > 0 || words.len() > 2),
        };
        let advice = key.map_or("options are written key=value".into(), |key| format!("write {key}=VALUE"));
        is_doubtful.then(|| format!("{} looks like an option; {advice}, with no spaces", shown(word.as_bytes())))
    };
    let is_size = |word: &str| {
        parse_size(word)
            .is_ok_and(|size| size >= 512 && (word.contains(char::is_alphabetic) || size.is_multiple_of(512)))
    };
    let follows_a_size = words.len() > 2 && parse_size(words[words.len() - 2]).is_ok();
    let is_bare_value =
        is_among(last, &["low", "normal", "high", "checkpoint"]) || is_size(last) || (follows_a_size && is_unit(last));
    if words.iter().any(|word| word.starts_with('#') || ["//", ";", "--"].contains(word)) {
        return Some("a comment cannot follow a bare path; give it a line of its own".into());
    }
    if text.starts_with(['\'', '`', '‘', '“', '«', '„']) || text.ends_with(['"', '’', '”']) {
        return Some("a path is quoted with plain double quotes".into());
    }
    if text.ends_with([',', ';']) || text.trim() != text || text.contains("\\ ") || text.contains('*') {
        return Some("it has a comma, an odd space, a backslash or a *, which are taken as part of the name".into());
    }
    if is_phrase && follows_a_number && is_unit(first) {
        return Some(format!("{} looks like the unit of the size before it; drop the space", shown(first.as_bytes())));
    }
    let as_value =
        || (is_phrase && is_bare_value).then(|| format!("{} looks like an option's value", shown(last.as_bytes())));
    words.iter().enumerate().find_map(as_option).or_else(as_value)
}
