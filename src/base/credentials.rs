//! What a caller may do beyond its user and group, as the kernel would judge it.

use std::sync::OnceLock;

use rustix::thread::CapabilitySet;

use super::process::Caller;

/// A caller's groups, capabilities and umask, read from /proc when first needed. That must happen before the caller is
/// answered, since its thread id may be reused afterwards.
#[derive(Clone)]
pub struct Credentials {
    pub caller: Caller,
    /// `None` if the process cannot be seen.
    details: OnceLock<Option<Details>>,
}

#[derive(Clone)]
struct Details {
    groups: Vec<u32>,
    capabilities: CapabilitySet,
    umask: Option<u32>,
    /// The uid and gid ranges that the caller's user namespace maps. `None` if that namespace is the daemon's.
    namespace: Option<[Vec<std::ops::Range<u64>>; 2]>,
}

impl Details {
    fn read(caller: &Caller) -> Option<Self> {
        // An io_uring worker can act with other credentials than /proc shows for it.
        let status = caller.status().filter(|status| status.fuid == caller.uid)?;
        let numbers = |text: &str| text.split_whitespace().flat_map(str::parse).collect::<Vec<u32>>();
        let maps_of = |process: &str| {
            let map = |name| std::fs::read_to_string(format!("/proc/{process}/{name}")).unwrap_or_default();
            ["uid_map", "gid_map"].map(map)
        };
        let outer_ids = |line: &str| match numbers(line)[..] {
            [_, first, count] => u64::from(first)..u64::from(first) + u64::from(count),
            _ => 0..0,
        };
        let maps = Some(maps_of(&caller.thread.to_string())).filter(|maps| *maps != maps_of("self"));
        Some(Self {
            groups: status.groups,
            capabilities: CapabilitySet::from_bits_retain(status.capeff),
            umask: status.umask,
            namespace: maps.map(|maps| maps.map(|map| map.lines().map(outer_ids).collect())),
        })
    }
}

impl Credentials {
    pub fn of(caller: Caller) -> Self {
        Self { caller, details: OnceLock::new() }
    }

    /// The daemon's own credentials. Works even if /proc belongs to another pid namespace.
    pub fn own() -> Self {
        let (uid, gid) = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        let thread = std::fs::read_link("/proc/self").ok().and_then(|pid| pid.to_str()?.parse().ok());
        Self::of(Caller { uid, gid, thread: thread.unwrap_or(0) })
    }

    fn details(&self) -> Option<&Details> {
        self.details.get_or_init(|| Details::read(&self.caller)).as_ref()
    }

    /// Reads /proc at once, for work that goes on after the caller has been answered.
    pub fn captured(&self) -> Self {
        self.details();
        self.clone()
    }

    /// `None` if the process cannot be seen.
    pub fn is_in_group(&self, gid: u32) -> Option<bool> {
        if gid == self.caller.gid { Some(true) } else { Some(self.details()?.groups.contains(&gid)) }
    }

    pub fn umask(&self) -> u32 {
        self.details().and_then(|details| details.umask).unwrap_or(0o077)
    }

    /// Whether the caller has any of `wanted` in the daemon's user namespace.
    pub fn is_capable(&self, wanted: CapabilitySet) -> bool {
        self.details().is_some_and(|details| details.capabilities.intersects(wanted) && details.namespace.is_none())
    }

    /// Whether the caller has any of `wanted` over a file. Its user namespace must map the file's uid and gid.
    pub fn is_capable_over(&self, wanted: CapabilitySet, uid: u32, gid: u32) -> bool {
        let has = |ids: &[std::ops::Range<u64>], id: u32| ids.iter().any(|range| range.contains(&id.into()));
        self.details().is_some_and(|details| {
            let is_mapped =
                details.namespace.as_ref().is_none_or(|[users, groups]| has(users, uid) && has(groups, gid));
            details.capabilities.intersects(wanted) && is_mapped
        })
    }
}
