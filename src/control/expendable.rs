//! The commands that make a directory expendable, lift that, and list those that are.

use super::Session;
use super::command::GivenPath;
use super::reply::{Fields, Started, later};
use crate::base::credentials::Credentials;
use crate::base::error::{Context, Result};
use crate::base::text::quoted;
use crate::volume::{DirectoryStats, Limit};

fn described(fields: Fields, directory: &DirectoryStats) -> Fields {
    let limit = directory.limit_bytes.map_or("none".into(), |limit| limit.to_string());
    fields.with("limit", limit).with("bytes", directory.used_bytes).with("files", directory.files)
}

impl Session {
    pub(super) fn make_expendable(&self, caller: &Credentials, path: &GivenPath, limit: Limit) -> Result<Started> {
        let (volume, name) = (self.control.volume.clone(), quoted(&path.path));
        let made =
            self.locate(caller, path).and_then(|inside| volume.names.make_expendable(caller, inside.rooted(), limit));
        let directory = made.context(|| &name)?;
        later(async move {
            Ok(described(Fields::default(), &volume.expendables.until_settled(&directory).await.context(|| name)?))
        })
    }

    pub(super) fn lift_expendable(&self, caller: &Credentials, path: &GivenPath) -> Result<Fields> {
        let volume = &self.control.volume;
        let lifted = self.locate(caller, path).and_then(|inside| volume.names.lift_expendable(caller, inside.rooted()));
        lifted.map(|()| Fields::default()).context(|| quoted(&path.path))
    }

    pub(super) fn list_expendable(&self) -> Fields {
        let directories = self.control.volume.expendables.stats();
        let add = |fields: Fields, directory: &DirectoryStats| {
            described(fields.with_escaped("path", &directory.path), directory)
        };
        directories.iter().fold(Fields::default().with("directories", directories.len()), add)
    }
}
