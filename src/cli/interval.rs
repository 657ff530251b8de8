//! What happened between two readings of the stats, in words.

use serde_json::Value;

use crate::base::size::format_size;
use crate::client::items;

pub fn number(stats: &Value, pointer: &str) -> f64 {
    stats.pointer(pointer).and_then(Value::as_f64).unwrap_or(0.0)
}

/// The time between two readings. Fields are named by JSON pointers.
pub struct Interval<'a> {
    pub now: &'a Value,
    pub before: &'a Value,
}

impl Interval<'_> {
    pub fn growth(&self, pointer: &str) -> f64 {
        (number(self.now, pointer) - number(self.before, pointer)).max(0.0)
    }

    pub fn text(&self, pointer: &str) -> &str {
        self.now.pointer(pointer).and_then(Value::as_str).unwrap_or("?")
    }

    /// As hours, minutes and seconds.
    pub fn uptime(&self) -> String {
        let seconds = number(self.now, "/uptime_seconds") as u64;
        format!("{}:{:02}:{:02}", seconds / 3600, seconds / 60 % 60, seconds % 60)
    }

    pub fn level(&self, pointer: &str) -> String {
        format_size(number(self.now, pointer) as u64)
    }

    pub fn amount(&self, pointer: &str) -> String {
        format_size(self.growth(pointer) as u64)
    }

    /// The share of `good` in the two together.
    pub fn share(&self, good: &str, bad: &str) -> String {
        let (good, bad) = (self.growth(good), self.growth(bad));
        if good + bad > 0.0 { format!("{:.1}%", 100.0 * good / (good + bad)) } else { "-".into() }
    }

    pub fn hits(&self) -> String {
        let kept = self.growth("/cache/hit_bytes") - self.growth("/cache/prefetch_hit_bytes");
        format!(
            "{} of bytes read: {} kept in the cache, {} fetched in time, {} waited for",
            self.share("/cache/hit_bytes", "/cache/miss_bytes"),
            format_size(kept as u64),
            self.amount("/cache/prefetch_hit_bytes"),
            self.amount("/cache/miss_bytes"),
        )
    }

    /// What the learned step reads, and how that would change with the cache's memory. Empty if no step is known.
    pub fn step(&self) -> Vec<String> {
        if self.now["step"].is_null() {
            return Vec::new();
        }
        let [now, at_half, at_twice] =
            ["", "_at_half", "_at_twice"].map(|size| number(self.now, &format!("/step/drive_read_bytes{size}")));
        let of_the_drives = |bytes: f64| match bytes / number(self.now, "/engine/drive_bytes_per_second") {
            _ if bytes < 1.0 => "nothing".into(),
            seconds => format!("{} ({seconds:.2} s)", format_size(bytes as u64)),
        };
        vec![
            format!(
                "working set {}; a step reads {}, about {} of it from the drives",
                self.level("/step/working_set_bytes"),
                self.level("/step/read_bytes"),
                self.level("/step/drive_read_bytes"),
            ),
            format!(
                "in each step, twice the cache's memory would save {}, and half would cost {}",
                of_the_drives(now - at_twice),
                of_the_drives(at_half - now),
            ),
        ]
    }

    pub fn traffic(&self, section: &str, name: &str) -> String {
        let seconds = self.growth("/uptime_seconds").max(1e-6);
        let columns = ["read_bytes", "written_bytes"].map(|field| {
            let pointer = format!("{section}/{field}");
            format!("{:>12}/s{:>12}", format_size((self.growth(&pointer) / seconds) as u64), self.level(&pointer))
        });
        format!("{}  {name}", columns.concat())
    }

    pub fn learner(&self) -> String {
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

    pub fn expendable_directories(&self) -> impl Iterator<Item = String> {
        items(&self.now["expendable"]).iter().map(|now| {
            let before = items(&self.before["expendable"]).iter().find(|before| before["path"] == now["path"]);
            let it = Interval { now, before: before.unwrap_or(&Value::Null) };
            format!(
                "\"{}\": {}{} in {} files{}; {} hits, {} evictions of {}, {} damaged",
                it.text("/path"),
                it.level("/used_bytes"),
                if now["limit_bytes"].is_null() { String::new() } else { format!(" of {}", it.level("/limit_bytes")) },
                now["files"],
                if now["scanning"] == true { " so far" } else { "" },
                it.growth("/hits"),
                it.growth("/evictions"),
                it.amount("/evicted_bytes"),
                it.growth("/damaged_files"),
            )
        })
    }

    pub fn routes(&self) -> String {
        let names = self.now["route_bytes"].as_object().into_iter().flat_map(|routes| routes.keys());
        let used = names.map(|name| (name, self.growth(&format!("/route_bytes/{name}")) as u64));
        let used = used.filter(|(_, bytes)| *bytes > 0).map(|(name, bytes)| format!(", {name} {}", format_size(bytes)));
        let mount = self.growth("/mount/read_bytes") + self.growth("/mount/written_bytes");
        format!("mount {}{}", format_size(mount as u64), used.collect::<String>())
    }
}
