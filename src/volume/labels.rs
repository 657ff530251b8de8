//! Kinds and priorities, kept by path so that they outlast a file that is made anew.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::RwLock;

use crate::base::error::{Errno, Error, Result};
use crate::policy::Priority;

const MOST_LABELS: usize = 8192;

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

#[derive(Default)]
pub struct Labels(RwLock<HashMap<PathBuf, Label>>);

impl Labels {
    /// Adds to what the path has. An empty label removes it.
    pub fn set(&self, path: PathBuf, label: Label) -> Result<()> {
        let mut labels = self.0.write();
        let old = labels.remove(&path).unwrap_or_default();
        if label != Label::default() {
            if labels.len() >= MOST_LABELS {
                return Err(Error::new(
                    Errno::NOSPC,
                    format!("at most {MOST_LABELS} paths may have labels; label directories"),
                ));
            }
            labels.insert(path, label.or(&old));
        }
        Ok(())
    }

    /// A path's own label, completed from the directories above it.
    pub fn of(&self, path: &Path) -> Label {
        let labels = self.0.read();
        let ancestors = path.ancestors().take_while(|_| !labels.is_empty());
        ancestors.filter_map(|path| labels.get(path)).fold(Label::default(), Label::or)
    }
}
