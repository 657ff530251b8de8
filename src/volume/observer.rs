//! Shows each client's accesses and marks to the trace and the stats, and its steps to the learner.

use std::sync::Arc;
use std::time::Duration;

use super::access::FileAccess;
use super::counters::VolumeCounters;
use super::labels::{Label, Labels};
use super::lifecycle::Lifecycle;
use super::prefetcher::Prefetcher;
use super::trace::Trace;
use crate::base::quota::Users;

pub struct Observer {
    lifecycle: Arc<Lifecycle>,
    prefetcher: Arc<Prefetcher>,
    pub trace: Trace,
    pub labels: Labels,
    pub(super) counters: VolumeCounters,
}

impl Observer {
    pub(super) fn new(users: Users, lifecycle: Arc<Lifecycle>, prefetcher: Arc<Prefetcher>) -> Self {
        Self {
            lifecycle,
            prefetcher,
            trace: Trace::default(),
            labels: Labels::new(users),
            counters: Default::default(),
        }
    }

    pub(super) fn record(&self, access: &FileAccess, label: &Label, wait: Duration) {
        self.trace.record(access, label, wait, self.lifecycle.started.elapsed());
        self.counters.count(access, wait);
    }

    /// Without a number, the step is numbered one after the last.
    pub fn mark_step(&self, client: u32, number: Option<u64>) -> u64 {
        self.prefetcher.predictor.mark_step(client);
        self.trace.mark(client, self.lifecycle.started.elapsed(), |marks| {
            (marks.step, marks.stage) = (number.or(Some(marks.step.map_or(0, |last| last.saturating_add(1)))), None);
        })
    }

    pub fn mark_stage(&self, client: u32, name: String) {
        self.trace.mark(client, self.lifecycle.started.elapsed(), |marks| marks.stage = Some(name));
    }
}
