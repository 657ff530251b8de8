//! `spillfs stats`, and the summary that it shares with `top`.

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::Value;

use super::interval::{Interval, number};
use crate::base::error::Result;
use crate::base::terminal::say;
use crate::client::{items, mountpoint, notices, read_stats};

#[derive(clap::Args)]
pub struct Arguments {
    /// The mount to describe [default: $SPILLFS_DIR, or your only mount]
    mountpoint: Option<PathBuf>,

    /// Print every field, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let stats = read_stats(&mountpoint::served_or_default(arguments.mountpoint.as_deref())?)?;
    say(if arguments.json { format!("{stats:#}") } else { summary(&stats, &Value::Null).join("\n") });
    Ok(ExitCode::SUCCESS)
}

/// Describes the time since the reading `before`, or since mounting if that is null.
pub fn summary(now: &Value, before: &Value) -> Vec<String> {
    let it = Interval { now, before };
    let stores = items(&now["stores"]);
    let mut lines = vec![
        format!(
            "{}: up {}, pid {}, {}, flush {}",
            it.text("/mountpoint"),
            it.uptime(),
            now["pid"],
            it.text("/modes/engine"),
            it.text("/modes/flush"),
        ),
        String::new(),
        format!("{:>14}{:>12}{:>14}{:>12}", "read", "in all", "written", "in all"),
        it.traffic("/mount", "clients, through the mount"),
        it.traffic("/transfers", "clients, by transfers"),
    ];
    for index in 0..stores.len() {
        let section = format!("/stores/{index}");
        lines.push(it.traffic(&section, &format!("store {}", it.text(&format!("{section}/path")))));
    }
    lines.extend([
        String::new(),
        format!(
            "cache     {} of {} used, {} dirty, {} pinned",
            it.level("/cache/used_bytes"),
            it.level("/cache/size_bytes"),
            it.level("/cache/dirty_bytes"),
            it.level("/cache/pinned_bytes"),
        ),
        format!(
            "memory    {} taken ({}), {} of it offered to the kernel, {} in mapped files; at most {} so far",
            it.level("/cache/memory_bytes"),
            it.text("/modes/cache"),
            it.level("/cache/offered_bytes"),
            it.level("/cache/mapped_bytes"),
            it.level("/cache/peak_memory_bytes"),
        ),
        format!("hits      {}", it.hits()),
        format!(
            "prefetch  {} accurate: {} fetched, {} used, {} wasted",
            it.share("/cache/prefetch_used_bytes", "/cache/prefetch_wasted_bytes"),
            it.amount("/cache/prefetched_bytes"),
            it.amount("/cache/prefetch_used_bytes"),
            it.amount("/cache/prefetch_wasted_bytes"),
        ),
        format!("learner   {}", it.learner()),
    ]);
    lines.extend(it.step().iter().zip(["step", ""]).map(|(text, name)| format!("{name:10}{text}")));
    lines.extend([
        format!(
            "stalls    {:.3} s reading, {:.3} s writing, {:.3} s flushing",
            it.growth("/stall/read_seconds"),
            it.growth("/stall/write_seconds"),
            it.growth("/stall/flush_seconds"),
        ),
        format!("routes    {}", it.routes()),
        format!(
            "space     {} stored, {} available",
            it.level("/space/stored_bytes"),
            it.level("/space/available_bytes")
        ),
        format!(
            "faults    {} drive errors, {} checksum failures, {} lost",
            stores.iter().map(|store| number(store, "/errors")).sum::<f64>(),
            number(now, "/faults/checksum_failures"),
            it.level("/faults/lost_bytes"),
        ),
    ]);
    lines.extend(it.expendable_directories().map(|text| format!("expendable {text}")));
    lines.extend(notices(now).map(|notice| format!("notice    {notice}")));
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rates_and_shares_cover_only_the_period() {
        let reading = |seconds: u64, read: u64, hit: u64| {
            let stores = serde_json::json!([{"path": "/a", "read_bytes": read << 20}]);
            let cache = serde_json::json!({"hit_bytes": hit, "prefetch_hit_bytes": hit / 3, "miss_bytes": read});
            serde_json::json!({"uptime_seconds": seconds, "stores": stores, "cache": cache})
        };
        let text = summary(&reading(12, 108, 24), &reading(10, 100, 0)).join("\n");
        assert!(text.contains("4 MiB/s     108 MiB") && text.contains("hits      75.0%"), "{text}");
        assert!(text.contains("16 B kept in the cache, 8 B fetched in time, 8 B waited for"), "{text}");
    }
}
