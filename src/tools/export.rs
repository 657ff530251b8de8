//! Copying files out of an unmounted set of stores.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{FileType, XattrFlags};

use super::offline::{self, FileProgress};
use crate::base::error::{Context, Error, Result};
use crate::base::size::format_size;
use crate::base::terminal::complain;
use crate::base::text::quoted;
use crate::client::mountpoint::resolved;
use crate::store::{Attributes, Entry, SetAccess};
use crate::volume::{LostRanges, Volume, read_out};

const SALVAGED_SUFFIX: &str = ".salvaged";

pub struct ExportSummary {
    pub files: u64,
    pub bytes: u64,
    /// Each was reported as it happened.
    pub failures: u64,
}

struct Export<'a> {
    volume: &'a Arc<Volume>,
    destination: &'a Path,
    lost: LostRanges,
    tally: FileProgress,
    /// Where each file with several links was first copied to.
    linked: HashMap<u64, PathBuf>,
    directories: Vec<(PathBuf, Attributes)>,
    failures: u64,
}

/// With no `paths`, all of the volume.
pub fn export(stores: &[PathBuf], paths: &[PathBuf], destination: &Path, lost: LostRanges) -> Result<ExportSummary> {
    let volume = offline::open(stores, SetAccess::ReadOnly, "being exported")?;
    let destination = resolved(destination)?;
    if volume.store.set.members.iter().any(|member| destination.starts_with(&member.path)) {
        return Err(Error::invalid(format!("the destination {} is inside a store", quoted(&destination))));
    }
    let paths = if paths.is_empty() { &[PathBuf::new()][..] } else { paths };
    let find = |path: &PathBuf| {
        let path: PathBuf = path.iter().filter(|name| *name != "." && *name != "/").collect();
        Ok((volume.root.at_path(&path).context(|| quoted(&path))?, path))
    };
    let (tops, paths): (Vec<_>, Vec<_>) = paths.iter().map(find).collect::<Result<_>>()?;
    let tally = FileProgress::of("exporting", &volume, &tops);
    let (linked, directories) = Default::default();
    let mut export =
        Export { volume: &volume, destination: &destination, lost, tally, linked, directories, failures: 0 };
    for (top, path) in tops.into_iter().zip(paths) {
        std::fs::create_dir_all(destination.join(path.parent().unwrap_or(&path))).context(|| quoted(&destination))?;
        export.copy_tree(top, path);
    }
    // Last, and from the inside out, since a directory may be read-only.
    for (path, attributes) in export.directories.iter().rev() {
        File::open(path).map_err(Error::from).and_then(|made| restore(&made, attributes)).context(|| quoted(path))?;
    }
    rustix::fs::syncfs(File::open(&destination)?).context(|| quoted(&destination))?;
    Ok(ExportSummary { files: export.tally.files, bytes: export.tally.bytes, failures: export.failures })
}

/// Set-id bits are kept only together with the owner they were meant for.
fn restore(file: &File, attributes: &Attributes) -> Result<()> {
    let owner = attributes.owner;
    let is_owned = std::os::unix::fs::fchown(file, Some(owner.uid), Some(owner.gid)).is_ok();
    file.set_permissions(PermissionsExt::from_mode(if is_owned { owner.mode } else { owner.mode & 0o1777 }))?;
    Ok(file.set_times(std::fs::FileTimes::new().set_accessed(attributes.accessed).set_modified(attributes.modified))?)
}

impl Export<'_> {
    fn copy_tree(&mut self, top: Arc<Entry>, path: PathBuf) {
        let mut pending = vec![(top, path)];
        while let Some((entry, path)) = pending.pop() {
            let copied = self.copy(&entry, &self.destination.join(&path)).and_then(|()| {
                for item in if entry.kind == FileType::Directory { entry.list()? } else { Vec::new() } {
                    pending.push((entry.lookup(&item.name)?, path.join(item.name)));
                }
                Ok(())
            });
            if let Err(error) = copied {
                self.tally.progress.clear();
                complain(error.while_doing(quoted(path)));
                self.failures += 1;
            }
        }
    }

    fn copy(&mut self, entry: &Arc<Entry>, to: &Path) -> Result<()> {
        let attributes = self.volume.nodes.attributes(entry)?;
        match entry.kind {
            FileType::Directory if to.components().as_path().symlink_metadata().is_ok_and(|there| there.is_dir()) => {}
            FileType::Directory => {
                std::fs::create_dir(to)?;
                self.directories.push((to.into(), attributes));
            }
            FileType::Symlink => std::os::unix::fs::symlink(entry.read_link()?, to)?,
            FileType::RegularFile => {
                self.tally.advance(1, 0);
                match self.linked.get(&entry.id) {
                    Some(first) => std::fs::hard_link(first, to)?,
                    None => self.copy_file(entry, &attributes, to)?,
                }
            }
            _ => complain(format_args!("{}: left out, since it holds no data", entry.describe())),
        }
        Ok(())
    }

    /// The copy gets its name only once it is complete.
    fn copy_file(&mut self, entry: &Arc<Entry>, attributes: &Attributes, to: &Path) -> Result<()> {
        if to.symlink_metadata().is_ok() {
            return Err(Error::invalid("it exists in the destination already"));
        }
        let draft = to.with_file_name(format!(".spillfs-export-{}", std::process::id()));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft)?;
        let mut steps = || {
            file.set_len(attributes.size)?;
            let bad = read_out(self.volume, entry, self.lost, |offset, bytes| {
                self.tally.advance(0, bytes.len() as u64);
                Ok(file.write_all_at(bytes, offset)?)
            })?;
            for name in entry.xattr_names()? {
                _ = rustix::fs::fsetxattr(&file, &name, &entry.xattr(&name)?, XattrFlags::empty());
            }
            restore(&file, attributes)?;
            let spans: Vec<String> = bad.iter().take(8).map(|span| format!("{}..{}", span.start, span.end)).collect();
            let loss = format!("{} was lost, at bytes {}", format_size(bad.total()), spans.join(", "));
            let mut salvaged = to.as_os_str().to_owned();
            salvaged.push(SALVAGED_SUFFIX);
            match (bad.is_empty(), self.lost) {
                (true, _) => name(&draft, to),
                (false, LostRanges::Skip) => Err(Error::io(format!("{loss}; --salvage copies what is left"))),
                (false, LostRanges::Salvage) => name(&draft, salvaged.as_ref())
                    .and(Err(Error::io(format!("{loss}; salvaged as {}", quoted(salvaged))))),
            }
        };
        steps().inspect_err(|_| _ = std::fs::remove_file(&draft))?;
        self.linked.extend((attributes.links > 1).then(|| (entry.id, to.into())));
        Ok(())
    }
}

fn name(draft: &Path, to: &Path) -> Result<()> {
    if to.symlink_metadata().is_ok() {
        return Err(Error::invalid(format!("{} exists already", quoted(to))));
    }
    Ok(std::fs::rename(draft, to)?)
}
