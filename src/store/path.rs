//! What a store's path says before the store is opened.

use std::path::Path;

use serde_json::Value;

use super::manifest::MANIFEST;
use crate::base::error::{Context, Errno, Error, Result, if_exists};
use crate::base::text::quoted;

/// The deepest part of `store` that exists; `mount` makes the rest. Only ENOENT counts as missing.
pub fn nearest_existing(store: &Path) -> &Path {
    let is_missing = |path: &Path| path.symlink_metadata().is_err_and(|error| Error::from(error).errno == Errno::NOENT);
    store.ancestors().find(|path| !is_missing(path)).unwrap_or(store)
}

/// Refuses a path whose missing part looks mistyped, since making it would give a new, empty volume.
pub fn refuse_if_mistyped(store: &Path) -> Result<()> {
    let whole = std::path::absolute(store).context(|| quoted(store))?;
    let missing = whole.strip_prefix(nearest_existing(&whole)).unwrap_or(&whole);
    let given = store.to_string_lossy();
    let is_list = !store.exists() && given.split_whitespace().filter(|word| Path::new(word).is_dir()).count() > 1;
    let as_list = is_list.then_some(("the names of several directories", "give each store its own --store"));
    let Some((cause, fix)) = typing_mistake(&missing.to_string_lossy()).or(as_list) else { return Ok(()) };
    Err(Error::invalid(format!(
        "store {}: it does not exist, and has {cause}; {fix}, or make the directory first if the name is meant",
        quoted(store)
    )))
}

/// Like [`refuse_if_mistyped`], but checks only for what a shell should have expanded, since this directory's name may
/// well hold a colon or a comma.
pub fn refuse_if_unexpanded(directory: &Path) -> Result<()> {
    let whole = std::path::absolute(directory)?;
    let missing = whole.strip_prefix(nearest_existing(&whole)).unwrap_or(&whole);
    let Some((cause, _)) = typing_mistake(&missing.to_string_lossy()).filter(|(_, fix)| *fix == EXPAND) else {
        return Ok(());
    };
    Err(Error::invalid(format!("it does not exist, and has {cause}; {EXPAND}, or make it first if the name is meant")))
}

const EXPAND: &str = "write the path out in full";

/// The cause and its fix.
fn typing_mistake(path: &str) -> Option<(&'static str, &'static str)> {
    let starts_variable =
        |rest: &str| rest.starts_with(|next: char| next.is_ascii_alphabetic() || "_{(".contains(next));
    let ends_in_space = |name: &str| name.trim_end_matches(['.', '~']).ends_with(char::is_whitespace);
    let repeat = "give each store its own --store";
    let mistakes = [
        (path.contains(':'), "a colon, as in fstab's list of stores", repeat),
        (path.contains(','), "a comma, as in a list", repeat),
        (path.contains(';'), "a semicolon, as in a list", repeat),
        (path.rsplit('/').skip(1).any(ends_in_space), "a space before a slash, as in a list", repeat),
        (path.split('/').any(|name| name.starts_with('~')), "a ~ that no shell expanded", EXPAND),
        (path.split('$').skip(1).any(starts_variable), "a $VARIABLE that no shell expanded", EXPAND),
        (path.contains(['*', '?', '[']), "a pattern that matched nothing", EXPAND),
        (path.starts_with(['\'', '"']) || path.ends_with(['\'', '"']), "quotes that no shell removed", "drop them"),
        (path.split('/').any(|name| name.trim() != name), "a space or a line ending around a name", "drop it"),
    ];
    mistakes.into_iter().find(|(is_there, ..)| *is_there).map(|(_, cause, fix)| (cause, fix))
}

pub fn read_manifest(store: &Path) -> Result<Option<Value>> {
    let text = if_exists(std::fs::read(store.join(MANIFEST))).context(|| format!("cannot read its {MANIFEST}"))?;
    let parsed = text.map(|text| serde_json::from_slice(&text)).transpose();
    parsed.map_err(|why| Error::invalid(format!("its {MANIFEST} is damaged: {why}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_and_unexpanded_names_are_mistakes() {
        for path in [
            "a:/b", "a:b", "a,b", "a;b", "a /b", "a\n/b", "a ./b", "a ~/b", "~", "~me/a", "$A/b", "a-${B}", "nvme*/a",
            "n[01]", "a\r", " a", "'/a'",
        ] {
            assert!(typing_mistake(path).is_some(), "{path}");
        }
    }

    #[test]
    fn unusual_names_are_not() {
        for path in ["", "my drive/my store", "old~/a", "a$", "5$/a", "é/.a", "a=b"] {
            assert_eq!(typing_mistake(path), None, "{path}");
        }
    }
}
