//! Who is calling.

/// What a FUSE request says of its sender.
#[derive(Clone, Copy, Debug)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    /// Zero from outside the daemon's pid namespace.
    pub thread: u32,
}

impl Caller {
    fn status_field(&self, name: &str) -> Option<String> {
        let status = std::fs::read(format!("/proc/{}/status", self.thread)).ok()?;
        // The process name comes first, and may hold any byte but a raw newline.
        let line = status.split(|&byte| byte == b'\n').find_map(|line| line.strip_prefix(name.as_bytes()))?;
        Some(String::from_utf8_lossy(line).trim().to_owned())
    }

    pub fn process(&self) -> u32 {
        self.status_field("Tgid:").and_then(|id| id.parse().ok()).unwrap_or(self.thread)
    }

    /// `None` if the process cannot be seen.
    pub fn is_in_group(&self, gid: u32) -> Option<bool> {
        if gid == self.gid {
            return Some(true);
        }
        Some(self.status_field("Groups:")?.split_whitespace().any(|group| group.parse() == Ok(gid)))
    }

    pub fn umask(&self) -> u32 {
        self.status_field("Umask:").and_then(|mask| u32::from_str_radix(&mask, 8).ok()).unwrap_or(0o077)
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
