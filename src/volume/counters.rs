//! How much clients have read and written, and how long they waited.

use std::time::Duration;

use serde::Serialize;

use super::access::{FileAccess, Origin};
use crate::base::measure::{Counter, Latency};
use crate::base::ranges::length;

#[derive(Default, Serialize)]
pub(super) struct Traffic {
    reads: Counter,
    writes: Counter,
    read_bytes: Counter,
    written_bytes: Counter,
    read_latency: Latency,
    write_latency: Latency,
}

#[derive(Default)]
pub(super) struct VolumeCounters {
    pub mount: Traffic,
    pub transfers: Traffic,
    pub read_stall_ns: Counter,
    pub flush_latency: Latency,
}

impl VolumeCounters {
    pub fn count(&self, access: &FileAccess, elapsed: Duration) {
        let traffic = if access.origin == Origin::Mount { &self.mount } else { &self.transfers };
        let (calls, total, latency) = match access.direction.is_write() {
            true => (&traffic.writes, &traffic.written_bytes, &traffic.write_latency),
            false => (&traffic.reads, &traffic.read_bytes, &traffic.read_latency),
        };
        calls.add(1);
        total.add(length(&access.span));
        latency.record(elapsed);
        if !access.hit && !access.direction.is_write() {
            self.read_stall_ns.add(elapsed.as_nanos() as u64);
        }
    }
}
