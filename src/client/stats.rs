//! Reading a live mount's stats.

use std::path::Path;

use serde_json::Value;

use crate::base::error::{Context, Result};
use crate::base::text::quoted;
use crate::volume::SPECIAL_DIRECTORY;

pub fn read_stats(mountpoint: &Path) -> Result<Value> {
    let path = mountpoint.join(SPECIAL_DIRECTORY).join("stats");
    let text = std::fs::read(&path).context(|| format!("cannot read {}", quoted(&path)))?;
    Ok(serde_json::from_slice(&text).map_err(std::io::Error::from)?)
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

pub fn notices(stats: &Value) -> impl Iterator<Item = &str> {
    items(&stats["notices"]).iter().filter_map(Value::as_str)
}
