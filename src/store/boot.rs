//! Tells a power loss from a crash of the daemon.

use std::path::Path;

use rustix::fs;

use super::member::Member;
use crate::base::process::boot_id;
use crate::base::text::stable_hash;

/// What must stay the same for unsynced writes to have survived. Zero stands for unknown.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct BootIdentity {
    pub boot: u32,
    /// Changes when a store's filesystem is mounted anew, as after its drive alone lost power.
    pub filesystems: u32,
}

impl BootIdentity {
    pub fn now(members: &[Member]) -> Self {
        let hash = |text: Option<String>| text.map_or(0, |text| (stable_hash(text) as u32).max(1));
        let instances: Option<Vec<u64>> = members.iter().map(|member| filesystem_instance(member.device)).collect();
        Self { boot: hash(boot_id()), filesystems: hash(instances.map(|instances| format!("{instances:?}"))) }
    }

    pub fn of_another_boot(self) -> Self {
        Self { boot: self.boot.wrapping_add(1).max(1), ..self }
    }

    pub fn was_cut_since(self, earlier: Self) -> bool {
        let differ = |now, then| now != 0 && then != 0 && now != then;
        differ(self.boot, earlier.boot) || differ(self.filesystems, earlier.filesystems)
    }
}

/// The filesystem's directory in sysfs gets a new inode number each time that it is mounted from its drive. Unlike a
/// mount id, that number is the same in every container.
fn filesystem_instance(device: u64) -> Option<u64> {
    let link = std::fs::read_link(format!("/sys/dev/block/{}:{}", fs::major(device), fs::minor(device))).ok()?;
    let directory = |kind| Some(Path::new("/sys/fs").join(kind).join(link.file_name()?));
    ["ext4", "xfs", "f2fs"].into_iter().find_map(|kind| Some(fs::stat(directory(kind)?).ok()?.st_ino))
}
