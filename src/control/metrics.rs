//! The stats as Prometheus text. Names follow the stats' own, so the two cannot drift apart.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::Value;

/// Fields, or whole sections, that can go down. Every other number counts up.
const GAUGES: [&str; 32] = [
    "uptime_seconds",
    "job_tasks",
    "space",
    "modes",
    "cache.size_bytes",
    "cache.memory_bytes",
    "cache.peak_memory_bytes",
    "cache.offered_bytes",
    "cache.mapped_bytes",
    "cache.used_bytes",
    "cache.dirty_bytes",
    "cache.pinned_bytes",
    "learner.enabled",
    "learner.cache_bytes",
    "learner.clients",
    "learner.predictable_clients",
    "learner.plans",
    "learner.remembered_accesses",
    "learner.memory_bytes",
    "learner.unlearned",
    "step",
    "engine.drive_bytes_per_second",
    "engine.peak_in_flight",
    "stores.direct_io",
    "expendable.limit_bytes",
    "expendable.used_bytes",
    "expendable.files",
    "expendable.scanning",
    "control.sessions",
    "control.pending_tickets",
    "control.registered_buffers",
    "control.registered_bytes",
];

/// Each metric's header and samples.
#[derive(Default)]
struct Families(BTreeMap<String, String>);

fn label(name: &str, value: &Value) -> String {
    let text = value.as_str().unwrap_or_default().replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n");
    format!("{name}=\"{text}\"")
}

impl Families {
    fn add(&mut self, field: &str, suffix: &str, kind: &str, samples: &[(&str, &str, f64)]) {
        let name = format!("spillfs_{}{suffix}", field.replace('.', "_"));
        let header = || format!("# HELP {name} The stats field {field}.\n# TYPE {name} {kind}\n");
        let text = self.0.entry(name.clone()).or_insert_with(header);
        for (part, labels, value) in samples {
            let labels = if labels.is_empty() { String::new() } else { format!("{{{labels}}}") };
            _ = writeln!(text, "{name}{part}{labels} {value}");
        }
    }

    fn walk(&mut self, field: &str, labels: &str, value: &Value) {
        let number = |value: &Value| value.as_f64().or(value.as_bool().map(f64::from));
        let inner = |key: &str| if field.is_empty() { key.into() } else { format!("{field}.{key}") };
        match (field, value) {
            ("pid" | "format" | "gpu.advice", _) => {}
            ("stores" | "expendable", Value::Array(items)) => {
                let name = if field == "stores" { "store" } else { "directory" };
                items.iter().for_each(|item| self.walk(field, &label(name, &item["path"]), item))
            }
            ("gpu.workers", Value::Array(workers)) => self.add(field, "", "gauge", &[("", "", workers.len() as f64)]),
            ("route_bytes" | "fallbacks", Value::Object(counts)) => {
                let name = if field == "fallbacks" { "cause" } else { "route" };
                counts.iter().for_each(|(key, count)| self.walk(field, &label(name, &key.as_str().into()), count));
            }
            (_, Value::Object(latency)) if latency.contains_key("p99_us") => {
                let get = |key: &str| number(&latency[key]).unwrap_or(0.0);
                let p99 = ("", "quantile=\"0.99\"", get("p99_us") / 1e6);
                self.add(
                    field,
                    "_seconds",
                    "summary",
                    &[p99, ("_sum", "", get("total_seconds")), ("_count", "", get("count"))],
                );
            }
            (_, Value::Object(fields)) => fields.iter().for_each(|(key, value)| self.walk(&inner(key), labels, value)),
            _ => {
                let is_gauge = GAUGES
                    .iter()
                    .filter_map(|gauge| field.strip_prefix(gauge))
                    .any(|rest| rest.is_empty() || rest.starts_with('.'));
                let (suffix, kind) = if is_gauge { ("", "gauge") } else { ("_total", "counter") };
                if let Some(value) = number(value) {
                    self.add(field, suffix, kind, &[("", labels, value)]);
                }
            }
        }
    }
}

pub fn render(stats: &Value) -> String {
    let mut families = Families::default();
    families.walk("", "", stats);
    let modes = &stats["modes"];
    let labels =
        [label("version", &stats["version"]), label("engine", &modes["engine"]), label("flush", &modes["flush"])];
    families.add("version", "_info", "gauge", &[("", &labels.join(","), 1.0)]);
    families.0.into_values().collect()
}
