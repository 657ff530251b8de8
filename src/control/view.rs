//! The part of the volume that a session may name, and where its client has that mounted.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use super::Control;
use super::command::GivenPath;
use crate::base::credentials::Credentials;
use crate::base::error::{Errno, Error, Result, if_exists};
use crate::base::mounts::{self, Mount};
use crate::base::process::Caller;
use crate::store::{Entry, ROOT_ID};
use crate::volume::{Resolved, RootedPath};

/// Bounds a session's memory.
const MOST_MOUNTS: usize = 16;

pub struct View {
    /// The directory whose `.spillfs` the session was opened in.
    root: Arc<Entry>,
    /// The client's path for `root`, if it gave one with `hello`.
    pub declared_path: OnceLock<PathBuf>,
    /// The volume's mounts in the client's namespace.
    mounts: OnceLock<Vec<Mount>>,
}

pub struct PathInView<'a> {
    root: &'a Arc<Entry>,
    path: Cow<'a, Path>,
}

impl PathInView<'_> {
    pub fn rooted(&self) -> RootedPath<'_> {
        RootedPath { root: self.root, path: &self.path }
    }
}

impl View {
    pub fn new(root: Arc<Entry>) -> Self {
        Self { root, declared_path: OnceLock::new(), mounts: OnceLock::new() }
    }

    /// Read at the first call, which must be while the caller waits.
    pub fn mounts(&self, control: &Control, caller: &Caller) -> &[Mount] {
        let is_ours = |mount: &Mount| Some(mount.device) == control.device();
        self.mounts
            .get_or_init(|| mounts::seen_by(caller.thread).into_iter().filter(is_ours).take(MOST_MOUNTS).collect())
    }

    /// A path that looks mistyped is accepted only if it exists.
    pub fn locate<'a>(
        &'a self,
        control: &Control,
        caller: &Credentials,
        given: &'a GivenPath,
    ) -> Result<PathInView<'a>> {
        let path = match given.path.is_absolute() {
            true => self.made_relative(control, &caller.caller, &given.path)?,
            false => given.path.as_path().into(),
        };
        let path = PathInView { root: &self.root, path };
        let Some(typo) = &given.typo else { return Ok(path) };
        match if_exists(control.volume.names.resolve(caller, path.rooted()))? {
            Some(Resolved::Found(_)) => Ok(path),
            _ => Err(Error::invalid(format!("there is no such file, and {typo} (or put the path in double quotes)"))),
        }
    }

    fn made_relative<'a>(&self, control: &Control, caller: &Caller, path: &'a Path) -> Result<Cow<'a, Path>> {
        if let Some(rest) = self.declared_path.get().and_then(|declared| path.strip_prefix(declared).ok()) {
            return Ok(rest.into());
        }
        let mounts = self.mounts(control, caller);
        let under = mounts.iter().filter_map(|mount| Some((mount, path.strip_prefix(&mount.point).ok()?)));
        let relative = match under.min_by_key(|(_, rest)| rest.as_os_str().len()) {
            Some((mount, rest)) => self.root.path().and_then(|root| {
                Some(mount.root.join(rest).strip_prefix(Path::new("/").join(root)).ok()?.to_owned().into())
            }),
            None => path.strip_prefix(&control.mountpoint).ok().filter(|_| self.root.id == ROOT_ID).map(Into::into),
        };
        let unseen =
            ", or the daemon cannot see where this process has it; give a relative path, or `hello MOUNTPOINT` first";
        let cause = format!("the path leads outside the mount{}", if mounts.is_empty() { unseen } else { "" });
        relative.ok_or_else(|| Error::new(Errno::XDEV, cause))
    }
}
