//! `spillfs stats`, and the summary that it shares with `top`.

use std::path::PathBuf;
use std::process::ExitCode;

use serde_json::Value;

use crate::base::error::Result;
use crate::base::size::format_size;
use crate::base::terminal::say;
use crate::client::{items, mountpoint, notices, read_stats};

#[derive(clap::Args)]
pub struct Arguments {
    mountpoint: PathBuf,

    /// Print every field, as JSON
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<ExitCode> {
    let stats = read_stats(&mountpoint::served(&arguments.mountpoint)?)?;
    say(if arguments.json { format!("{stats:#}") } else { summary(&stats, &Value::Null).join("\n") });
    Ok(ExitCode::SUCCESS)
}

fn number(stats: &Value, pointer: &str) -> f64 {
    stats.pointer(pointer).and_then(Value::as_f64).unwrap_or(0.0)
}

/// The time between two readings. Fields are named by JSON pointers.
struct Interval<'a> {
    now: &'a Value,
    before: &'a Value,
}

impl Interval<'_> {
    fn growth(&self, pointer: &str) -> f64 {
        (number(self.now, pointer) - number(self.before, pointer)).max(0.0)
    }

    fn text(&self, pointer: &str) -> &str {
        self.now.pointer(pointer).and_then(Value::as_str).unwrap_or("?")
    }

    fn level(&self, pointer: &str) -> String {
        format_size(number(self.now, pointer) as u64)
    }

    fn amount(&self, pointer: &str) -> String {
        format_size(self.growth(pointer) as u64)
    }

    /// The share of `good` in the two together.
    fn share(&self, good: &str, bad: &str) -> String {
        let (good, bad) = (self.growth(good), self.growth(bad));
        if good + bad > 0.0 { format!("{:.1}%", 100.0 * good / (good + bad)) } else { "-".into() }
    }

    fn traffic(&self, section: &str, name: &str) -> String {
        let seconds = self.growth("/uptime_seconds").max(1e-6);
        let columns = ["read_bytes", "written_bytes"].map(|field| {
            let pointer = format!("{section}/{field}");
            format!("{:>12}/s{:>12}", format_size((self.growth(&pointer) / seconds) as u64), self.level(&pointer))
        });
        format!("{}  {name}", columns.concat())
    }

    fn learner(&self) -> String {
        const REASONS: [(&str, &str); 3] = [
            ("nothing_repeated", "repeated nothing yet"),
            ("order_varies", "in an order that varies"),
            ("step_too_long", "with a step too long to remember"),
        ];
        let learner = &self.now["learner"];
        if learner["enabled"] == false && learner["plans"] == 0 {
            return "off".into();
        }
        let count = |(field, text): &(&str, &str)| {
            Some(format!(", {} {text}", learner["unlearned"][field].as_u64().filter(|&count| count > 0)?))
        };
        let reasons: String = REASONS.iter().filter_map(count).collect();
        format!("{} of {} processes foreseen{reasons}", learner["predictable_clients"], learner["clients"])
    }

    fn routes(&self) -> String {
        let names = self.now["route_bytes"].as_object().into_iter().flat_map(|routes| routes.keys());
        let used = names.map(|name| (name, self.growth(&format!("/route_bytes/{name}")) as u64));
        let used = used.filter(|(_, bytes)| *bytes > 0).map(|(name, bytes)| format!(", {name} {}", format_size(bytes)));
        let mount = self.growth("/mount/read_bytes") + self.growth("/mount/written_bytes");
        format!("mount {}{}", format_size(mount as u64), used.collect::<String>())
    }
}

/// Describes the time since the reading `before`, or since mounting if that is null.
pub fn summary(now: &Value, before: &Value) -> Vec<String> {
    let it = Interval { now, before };
    let (uptime, stores) = (number(now, "/uptime_seconds") as u64, items(&now["stores"]));
    let mut lines = vec![
        format!(
            "{}: up {}:{:02}:{:02}, pid {}, {}, flush {}",
            it.text("/mountpoint"),
            uptime / 3600,
            uptime / 60 % 60,
            uptime % 60,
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
            "hits      {} of bytes read: {} hit, {} missed",
            it.share("/cache/hit_bytes", "/cache/miss_bytes"),
            it.amount("/cache/hit_bytes"),
            it.amount("/cache/miss_bytes"),
        ),
        format!(
            "prefetch  {} accurate: {} fetched, {} used, {} wasted",
            it.share("/cache/prefetch_used_bytes", "/cache/prefetch_wasted_bytes"),
            it.amount("/cache/prefetched_bytes"),
            it.amount("/cache/prefetch_used_bytes"),
            it.amount("/cache/prefetch_wasted_bytes"),
        ),
        format!("learner   {}", it.learner()),
        format!(
            "stalls    {:.3} s reading, {:.3} s writing, {:.3} s flushing",
            it.growth("/stall/read_seconds"),
            it.growth("/stall/write_seconds"),
            it.growth("/stall/flush_seconds"),
        ),
        format!("routes    {}", it.routes()),
        format!("space     {} used, {} available", it.level("/space/used_bytes"), it.level("/space/available_bytes")),
        format!(
            "faults    {} drive errors, {} checksum failures, {} lost",
            stores.iter().map(|store| number(store, "/errors")).sum::<f64>(),
            number(now, "/faults/checksum_failures"),
            it.level("/faults/lost_bytes"),
        ),
    ]);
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
            serde_json::json!({"uptime_seconds": seconds, "stores": stores, "cache": {"hit_bytes": hit, "miss_bytes": read}})
        };
        let text = summary(&reading(12, 108, 24), &reading(10, 100, 0)).join("\n");
        assert!(text.contains("4 MiB/s     108 MiB") && text.contains("hits      75.0%"), "{text}");
    }
}
