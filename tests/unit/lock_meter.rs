//! Adds up how long each global lock is held, for the benchmark of them.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use super::Subject;

static IS_ON: AtomicBool = AtomicBool::new(false);
static METERS: Mutex<Vec<Weak<Meter>>> = Mutex::new(Vec::new());

pub struct Meter {
    subject: Subject,
    nanoseconds: AtomicU64,
}

pub struct Timing<'a>(Option<(&'a Meter, Instant)>);

impl Meter {
    pub fn new(subject: Subject) -> Arc<Self> {
        let meter = Arc::new(Self { subject, nanoseconds: 0.into() });
        if IS_ON.load(Relaxed) {
            METERS.lock().push(Arc::downgrade(&meter));
        }
        meter
    }

    pub fn start(&self) -> Timing<'_> {
        Timing(IS_ON.load(Relaxed).then(|| (self, Instant::now())))
    }
}

impl Drop for Timing<'_> {
    fn drop(&mut self) {
        if let Some((meter, started)) = self.0 {
            meter.nanoseconds.fetch_add(started.elapsed().as_nanos() as u64, Relaxed);
        }
    }
}

/// For the locks that are made from now on.
pub fn switch_on() {
    IS_ON.store(true, Relaxed);
}

/// For each subject, the seconds that its busiest lock was held since the last call.
pub fn take_seconds() -> BTreeMap<Subject, f64> {
    let mut busiest = BTreeMap::<Subject, f64>::new();
    for meter in METERS.lock().iter().filter_map(Weak::upgrade) {
        let longest = busiest.entry(meter.subject).or_default();
        *longest = longest.max(meter.nanoseconds.swap(0, Relaxed) as f64 / 1e9);
    }
    busiest
}
