//! What `spillfs run` prints when its job is over.

use std::path::Path;

use serde_json::Value;

use super::interval::{Interval, number};
use crate::base::size::{MIB, format_size};
use crate::client::{items, notices};

/// Below these thresholds no advice is given.
const NOTABLE_BYTES: f64 = (256 * MIB) as f64;
const NOTABLE_SECONDS: f64 = 1.0;
const NOTABLE_SHARE_OF_TIME: f64 = 0.1;

pub fn job_summary(stats: &Value) -> Vec<String> {
    let (it, stores) = (Interval { now: stats, before: &Value::Null }, items(&stats["stores"]));
    let by_clients = |field: &str| it.growth(&format!("/mount/{field}")) + it.growth(&format!("/transfers/{field}"));
    let by_stores = |pointer| stores.iter().map(|store| number(store, pointer)).sum::<f64>();
    let (read, written) = (by_clients("read_bytes"), by_clients("written_bytes"));
    if read + written == 0.0 {
        return vec!["the job read and wrote nothing in $SPILLFS_DIR".into()];
    }
    let size = |bytes: f64| format_size(bytes as u64);
    let parent = |store: &Value| Some(format!("\"{}\"", Path::new(store["path"].as_str()?).parent()?.display()));
    let [reading, writing, flushing] =
        ["read", "write", "flush"].map(|kind| it.growth(&format!("/stall/{kind}_seconds")));
    let mut lines = vec![
        format!("moved   {} read, {} written in {}", size(read), size(written), it.uptime()),
        format!("routes  {}", it.routes()),
        format!(
            "cache   hit rate {}; {} read from and {} written to {}",
            it.share("/cache/hit_bytes", "/cache/miss_bytes"),
            size(by_stores("/read_bytes")),
            size(by_stores("/written_bytes")),
            stores.iter().filter_map(parent).collect::<Vec<_>>().join(", "),
        ),
        format!("waited  {reading:.1} s reading, {:.1} s writing, summed over requests", writing + flushing),
    ];
    lines.extend(it.expendable_directories().map(|text| format!("expendable {text}")));
    let mut advice: Vec<String> = notices(stats).map(Into::into).collect();
    let through_mount = it.growth("/mount/read_bytes") + it.growth("/mount/written_bytes");
    if through_mount > NOTABLE_BYTES.max((read + written) / 2.0) {
        advice.push(
            "most bytes were copied through the mount; --deepspeed, or spillfs.read and write, avoid that".into(),
        );
    }
    let is_notable = |seconds| seconds > NOTABLE_SECONDS.max(NOTABLE_SHARE_OF_TIME * it.growth("/uptime_seconds"));
    if is_notable(reading + writing) {
        let cache = it.level("/cache/size_bytes");
        advice.push(format!(
            "the job waited for the drives; raise --cache from {cache}, or add a --store on another drive"
        ));
    }
    if is_notable(flushing) && it.text("/modes/flush") == "close" {
        advice.push("the job waited for files to be written out; drop --flush close".into());
    }
    let (errors, lost) = (by_stores("/errors"), it.growth("/faults/lost_bytes"));
    if errors + lost > 0.0 {
        advice
            .push(format!("{errors} drive errors, and {} lost; see `dmesg`, and keep the log with --log", size(lost)));
    }
    lines.extend(advice.into_iter().map(|line| format!("advice  {line}")));
    lines
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn advice(stats: Value) -> Vec<String> {
        job_summary(&stats).into_iter().filter(|line| line.starts_with("advice")).collect()
    }

    #[test]
    fn advice_is_given_only_for_what_was_in_the_way() {
        let job = |route: &str, waited: f64| json!({"uptime_seconds": 100, route: {"read_bytes": 1u64 << 32}, "stall": {"read_seconds": waited}});
        assert_eq!(advice(job("transfers", 5.0)), [""; 0]);
        assert!(matches!(&advice(job("transfers", 20.0))[..], [line] if line.contains("--cache")));
        assert!(matches!(&advice(job("mount", 5.0))[..], [line] if line.contains("--deepspeed")));
    }
}
