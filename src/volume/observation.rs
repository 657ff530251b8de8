//! Shows each access of an open file to the learner and the observer.

use std::sync::Arc;
use std::time::Instant;

use super::access::{Direction, FileAccess, Origin};
use super::{Handle, Volume};
use crate::base::ranges::{Span, length};
use crate::cache::CachedFile;
use crate::policy::{Access, Client, Prediction};

/// An access under way. It is ranked, counted and traced when dropped.
pub(super) struct AccessGuard {
    pub access: FileAccess,
    volume: Arc<Volume>,
    file: Arc<CachedFile>,
    client: Client,
    prediction: Prediction,
    started: Instant,
}

impl Handle {
    pub(super) fn begin_access(
        &self,
        span: &Span,
        size_before: u64,
        direction: Direction,
        origin: Origin,
    ) -> AccessGuard {
        let (volume, client, started) = (self.volume.clone(), self.mode.client, Instant::now());
        let access = Access {
            client,
            path: &self.path,
            path_hash: self.path_hash,
            file_size: size_before,
            span: span.clone(),
            is_write: direction.is_write(),
            is_transfer: origin == Origin::Transfer,
            bypasses_cache: origin == Origin::Transfer && direction.is_write() && !self.keeps_transfer_in_cache(span),
            time: (volume.options.clock)(&volume.lifecycle.started),
            drive_bytes_per_second: volume.store.engine.queues.bytes_per_second(),
        };
        let (model, prediction) = volume.prefetcher.predictor.observe(&access);
        volume.cache.advance_to(prediction.tick + length(span));
        volume.prefetcher.start_fetching(&model, client);
        let access = FileAccess {
            client,
            path: self.path.clone(),
            span: span.clone(),
            direction,
            origin,
            hit: direction.is_write(),
        };
        AccessGuard { access, volume, file: self.file.clone(), client: model, prediction, started }
    }
}

impl AccessGuard {
    /// If the access was foreseen: the offset at which the run that it belongs to will end.
    pub fn expected_end(&self) -> Option<u64> {
        self.prediction.expected_end
    }
}

impl Drop for AccessGuard {
    fn drop(&mut self) {
        let (volume, access, wait) = (&self.volume, &self.access, self.started.elapsed());
        let label = volume.observer.labels.of(&access.path);
        volume.cache.apply_prediction(&self.file, &self.prediction, label.priority());
        self.client.finish((volume.options.clock)(&volume.lifecycle.started));
        volume.prefetcher.start_fetching(&self.client, access.client);
        volume.observer.record(access, &label, wait);
    }
}
