//! Kinds and priorities, kept by path so that they outlast a file that is made anew.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;

use crate::base::error::{Errno, Result};
use crate::base::quota::{Quota, Share, Users};
use crate::policy::Priority;

const MOST_LABELS: u64 = 8192;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Label {
    pub kind: Option<Arc<str>>,
    pub priority: Option<Priority>,
}

impl Label {
    /// Checkpoints are written once and seldom read, so they go first unless told otherwise.
    pub fn priority(&self) -> Priority {
        self.priority.unwrap_or(if self.kind.as_deref() == Some("checkpoint") {
            Priority::Low
        } else {
            Priority::Normal
        })
    }

    fn or(self, other: &Self) -> Self {
        Self { kind: self.kind.or_else(|| other.kind.clone()), priority: self.priority.or(other.priority) }
    }
}

pub struct Labels {
    by_path: RwLock<HashMap<PathBuf, (Label, Share)>>,
    quota: Arc<Quota>,
}

impl Labels {
    pub(super) fn new(users: Users) -> Self {
        let quota = Quota::new(MOST_LABELS, users, "paths may have labels; label directories", Errno::NOSPC);
        Self { by_path: RwLock::default(), quota }
    }

    /// Adds to what the path has. An empty label removes it.
    pub fn set(&self, user: u32, path: PathBuf, label: Label) -> Result<()> {
        let mut labels = self.by_path.write();
        if label == Label::default() {
            labels.remove(&path);
        } else if let Some((old, _)) = labels.get_mut(&path) {
            *old = label.or(old);
        } else {
            labels.insert(path, (label, self.quota.take(user, 1)?));
        }
        Ok(())
    }

    /// A path's own label, completed from the directories above it.
    pub fn of(&self, path: &Path) -> Label {
        let labels = self.by_path.read();
        let ancestors = path.ancestors().take_while(|_| !labels.is_empty());
        ancestors.filter_map(|path| Some(&labels.get(path)?.0)).fold(Label::default(), Label::or)
    }
}
