//! Accesses as JSON lines. It costs nothing unread, and drops lines rather than wait for a reader.

use std::num::NonZeroUsize;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Duration;

use lru::LruCache;
use parking_lot::{Mutex, RwLock};
use serde_json::{Value, json};

use super::Label;
use super::access::{FileAccess, Origin};
use crate::base::error::{Errno, Error, Result};
use crate::base::line_queue::LineQueue;
use crate::base::ranges::length;
use crate::base::text::escaped;

const MOST_READERS: usize = 8;
const MOST_UNREAD: usize = 2 << 20;
const MOST_CLIENTS: NonZeroUsize = NonZeroUsize::new(1024).unwrap();

#[derive(Clone, Default)]
pub(super) struct StepMark {
    pub step: Option<u64>,
    pub stage: Option<String>,
}

struct Reader {
    lines: Weak<LineQueue>,
    dropped: AtomicU64,
}

pub struct Trace {
    readers: RwLock<Vec<Reader>>,
    /// Each client's marks, and the latest of all, which a process that sets none goes by.
    marks: Mutex<(LruCache<u32, StepMark>, StepMark)>,
}

impl Default for Trace {
    fn default() -> Self {
        Self { readers: RwLock::default(), marks: Mutex::new((LruCache::new(MOST_CLIENTS), StepMark::default())) }
    }
}

impl Trace {
    pub fn subscribe(&self) -> Result<Arc<LineQueue>> {
        let mut readers = self.readers.write();
        readers.retain(|reader| reader.lines.strong_count() > 0);
        if readers.len() >= MOST_READERS {
            return Err(Error::new(Errno::BUSY, format!("the trace has {MOST_READERS} readers already")));
        }
        let lines = Arc::default();
        readers.push(Reader { lines: Arc::downgrade(&lines), dropped: 0.into() });
        Ok(lines)
    }

    fn marks_of(&self, client: u32) -> StepMark {
        let (own, latest) = &mut *self.marks.lock();
        own.get(&client).unwrap_or(latest).clone()
    }

    /// Changes the client's marks, and gives its step number.
    pub(super) fn mark(&self, client: u32, time: Duration, change: impl FnOnce(&mut StepMark)) -> u64 {
        let mut marks = self.marks_of(client);
        change(&mut marks);
        {
            let (own, latest) = &mut *self.marks.lock();
            own.put(client, marks.clone());
            latest.clone_from(&marks);
        }
        let time = time.as_secs_f64();
        self.emit(|| json!({"time": time, "pid": client, "op": "mark", "step": marks.step, "stage": marks.stage}));
        marks.step.unwrap_or(0)
    }

    pub(super) fn record(&self, access: &FileAccess, label: &Label, wait: Duration, end: Duration) {
        self.emit(|| {
            let marks = self.marks_of(access.client);
            json!({
                "time": end.saturating_sub(wait).as_secs_f64(),
                "pid": access.client,
                "op": access.direction.name(),
                "step": marks.step,
                "stage": marks.stage,
                "path": escaped(&*access.path),
                "kind": label.kind.as_deref(),
                "offset": access.span.start,
                "size": length(&access.span),
                "route": if access.origin == Origin::Mount { "mount" } else { "transfer" },
                "hit": access.hit,
                "wait_us": wait.as_micros() as u64,
            })
        });
    }

    fn emit(&self, event: impl Fn() -> Value) {
        let mut line = None;
        for reader in self.readers.read().iter() {
            let Some(lines) = reader.lines.upgrade() else { continue };
            if lines.unread_bytes() > MOST_UNREAD {
                reader.dropped.fetch_add(1, Relaxed);
                continue;
            }
            if let dropped @ 1.. = reader.dropped.swap(0, Relaxed) {
                lines.push(&json!({"op": "dropped", "lines": dropped}).to_string());
            }
            lines.push(line.get_or_insert_with(|| event().to_string()));
        }
    }
}
