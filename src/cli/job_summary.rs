//! What `spillfs run` prints when its job is over.

use std::path::Path;

use serde_json::Value;

use super::interval::{Interval, number};
use crate::base::size::{GIB, MIB, format_size};
use crate::client::{items, notices};

/// Below these thresholds no advice is given.
const NOTABLE_BYTES: f64 = (256 * MIB) as f64;
const NOTABLE_SECONDS: f64 = 1.0;
const NOTABLE_SHARE_OF_TIME: f64 = 0.1;

/// A size as `--cache` takes it, rounded up.
fn as_flag(bytes: f64) -> String {
    let (unit, letter) = if bytes > (4 * GIB) as f64 { (GIB, 'G') } else { (MIB, 'M') };
    format!("{}{letter}", (bytes / unit as f64).ceil())
}

fn remedy_for_waiting(it: &Interval) -> String {
    const DRIVE: &str = "add a --store on another drive";
    let (size, taken) = (number(it.now, "/cache/size_bytes"), number(it.now, "/cache/peak_memory_bytes"));
    let is_fixed = it.text("/modes/cache") == "fixed";
    let working_set = it.now["step"]["working_set_bytes"].as_f64();
    match working_set {
        Some(bytes) if bytes > size && is_fixed => {
            format!("--cache {} would hold its working set, or {DRIVE}", as_flag(bytes))
        }
        Some(bytes) if bytes > size => {
            format!("{} more of free memory would hold its working set, or {DRIVE}", as_flag(bytes - size))
        }
        None if is_fixed && taken >= size => format!("try --cache {}, or {DRIVE}", as_flag(2.0 * size)),
        None if taken >= size => format!("try with {} more of free memory, or {DRIVE}", as_flag(size)),
        _ => format!("a larger cache would not help, so {DRIVE}"),
    }
}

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
    lines.push(format!("memory  the cache took up to {}", it.level("/cache/peak_memory_bytes")));
    lines.extend(it.step().iter().zip(["step", ""]).map(|(text, name)| format!("{name:8}{text}")));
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
        advice.push(format!("the job waited for the drives; {}", remedy_for_waiting(&it)));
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
        let job = |route: &str, waited: f64| {
            let mut stats = json!({"uptime_seconds": 100, route: {"read_bytes": 4 * GIB}});
            (stats["stall"], stats["modes"]) = (json!({"read_seconds": waited}), json!({"cache": "fixed"}));
            stats
        };
        assert_eq!(advice(job("transfers", 5.0)), [""; 0]);
        assert!(matches!(&advice(job("transfers", 20.0))[..], [line] if line.contains("--cache")));
        assert!(matches!(&advice(job("mount", 5.0))[..], [line] if line.contains("--deepspeed")));
    }

    #[test]
    fn advice_names_a_size() {
        let remedy = |mode: &str, working_set: Option<u64>| {
            let cache = json!({"size_bytes": GIB, "peak_memory_bytes": GIB});
            let now = json!({"modes": {"cache": mode}, "cache": cache, "step": {"working_set_bytes": working_set}});
            remedy_for_waiting(&Interval { now: &now, before: &Value::Null })
        };
        assert!(remedy("fixed", Some(21 * GIB + 1)).starts_with("--cache 22G would"));
        assert!(remedy("auto", Some(3 * GIB)).starts_with("2048M more"));
        assert!(remedy("fixed", None).starts_with("try --cache 2048M"));
        assert!(remedy("auto", None).starts_with("try with 1024M more"));
        assert!(remedy("auto", Some(GIB / 2)).contains("would not help"));
    }
}
