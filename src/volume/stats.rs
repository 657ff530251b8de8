//! What the volume reports of itself. docs/stats.md describes each field.

use std::time::Duration;

use serde::Serialize;
use serde_json::{Value, json};

use super::Volume;
use super::access::{FileAccess, Origin};
use crate::base::measure::{Counter, Latency};
use crate::base::process::pid_namespace_of;
use crate::base::ranges::length;
use crate::base::text::escaped;
use crate::store::FORMAT_VERSION;

#[derive(Default, Serialize)]
struct Traffic {
    reads: Counter,
    writes: Counter,
    read_bytes: Counter,
    written_bytes: Counter,
    read_latency: Latency,
    write_latency: Latency,
}

#[derive(Default)]
pub(super) struct VolumeCounters {
    mount: Traffic,
    transfers: Traffic,
    read_stall_ns: Counter,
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

/// `base` with the fields of `more` added.
fn merged(mut base: Value, more: impl Serialize) -> Value {
    if let (Some(fields), Value::Object(more)) = (base.as_object_mut(), json!(more)) {
        fields.extend(more);
    }
    base
}

impl Volume {
    pub fn stats(&self) -> Value {
        let (set, engine, counters) = (&self.store.set, &self.store.engine, &self.counters);
        let stores = set.members.iter().zip(&engine.stats.drives);
        let stores = stores.map(|(member, drive)| {
            merged(json!({"path": escaped(&member.path), "direct_io": member.direct.is_some()}), drive)
        });
        let modes = json!({
            "engine": engine.backend().name(),
            "direct_io": set.members.iter().all(|member| member.direct.is_some()),
            "registered_buffers": engine.backend().has_registered_buffers(),
            "memory_locked": self.cache.pool.locked,
            "alignment": set.alignment(),
            "stripe_size": set.stripe_size(),
            "flush": self.options.flush,
            "checksum": set.checksum,
            "read_only": self.options.read_only,
            "scratch": set.is_scratch(),
        });
        let usage = self.space.usage_now().ok();
        let (unlinked_files, unlinked_bytes) = self.store.unlinked_usage();
        let flush = counters.flush_latency.summary();
        json!({
            "version": env!("CARGO_PKG_VERSION"),
            "format": FORMAT_VERSION,
            "volume": set.id(),
            "pid": std::process::id(),
            "pid_namespace": pid_namespace_of("self"),
            "uptime_seconds": self.lifecycle.started.elapsed().as_secs_f64(),
            "modes": merged(modes, engine.options),
            "notices": self.notices.all(),
            "mount": counters.mount,
            "transfers": counters.transfers,
            "flush_latency": flush,
            "stall": {
                "read_seconds": counters.read_stall_ns.get() as f64 / 1e9,
                "write_seconds": self.cache.stats.write_stall_ns.get() as f64 / 1e9,
                "flush_seconds": flush.total_seconds,
            },
            "cache": merged(json!({"size_bytes": self.cache.pool.size()}), &self.cache.stats),
            "learner": self.prefetcher.predictor.stats(),
            "engine": *engine.stats,
            "stores": stores.collect::<Vec<_>>(),
            "space": {
                "capacity_bytes": set.capacity,
                "total_bytes": usage.map(|usage| usage.total),
                "used_bytes": usage.map(|usage| usage.used),
                "available_bytes": usage.map(|usage| usage.available),
                "unlinked_files": unlinked_files,
                "unlinked_bytes": unlinked_bytes,
            },
            "expendable": self.expendables.stats(),
            "unchecked": self.store.unchecked,
            "faults": {"lost_bytes": self.store.lost_bytes, "checksum_failures": self.store.checksum_failures},
        })
    }
}
