//! Processes, ours and our callers', and the machine that they run on.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// What a FUSE request says of its sender.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    /// Zero from outside the daemon's pid namespace.
    pub thread: u32,
}

impl Caller {
    /// Its name, which comes first, may hold any byte but a raw newline.
    pub(super) fn status(&self) -> Option<String> {
        Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{}/status", self.thread)).ok()?).into_owned())
    }

    pub fn process(&self) -> u32 {
        let id = |status: String| status.lines().find_map(|line| line.strip_prefix("Tgid:")?.trim().parse().ok());
        self.status().and_then(id).unwrap_or(self.thread)
    }
}

/// False for one that has exited, even if nobody has reaped it.
pub fn is_running(pid: u32) -> bool {
    let status = std::fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    String::from_utf8_lossy(&status).rsplit_once(") ").is_some_and(|(_, fields)| !fields.starts_with(['Z', 'X']))
}

/// The machine's memory, or the limit of our control group if that is lower.
pub fn memory_limit() -> u64 {
    let system = rustix::system::sysinfo();
    let groups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or("");
    let own = std::path::Path::new("/sys/fs/cgroup").join(own);
    let files = own.ancestors().map(|group| group.join("memory.max"));
    let files = files.chain(["/sys/fs/cgroup/memory/memory.limit_in_bytes".into()]);
    let limits = files.filter_map(|file| std::fs::read_to_string(file).ok()?.trim().parse().ok());
    limits.fold(system.totalram * u64::from(system.mem_unit), u64::min)
}

/// The major and minor number of a kernel's release.
pub fn version_of(release: &str) -> [u32; 2] {
    let mut numbers = release.split(|letter: char| !letter.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    [(); 2].map(|()| numbers.next().unwrap_or(0))
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

/// Takes whatever the hard limits allow.
pub fn raise_limits() {
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
}
