//! Where a volume lies if no store is given: in the home directory, which the nodes of a cluster may share.

use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use crate::base::error::{Context, Errno, Error, Result};
use crate::base::mounts::shared_filesystem;
use crate::base::process::host_name;
use crate::base::text::{quoted, stable_hash};

/// The first host to ask gets the store that is named after the mountpoint alone, even if that exists already. Every
/// other host gets one with its own name added.
pub fn default_store(parent: &Path, mountpoint: &Path) -> Result<PathBuf> {
    let name = mountpoint.file_name().unwrap_or_default().to_string_lossy();
    let name = format!("{name:.40}-{:016x}", stable_hash(mountpoint));
    let host = host_name().replace('/', "_");
    let own = parent.join(format!("{name}-{host}"));
    let is_first = || is_first_host(&parent.join(format!("{name}.host")), &host).context(|| quoted(parent));
    Ok(if !own.exists() && is_first()? { parent.join(name) } else { own })
}

/// The claim is a symbolic link, which appears whole or not at all on any filesystem.
fn is_first_host(claim: &Path, host: &str) -> Result<bool> {
    let parent = claim.parent().ok_or(Errno::INVAL)?;
    std::fs::create_dir_all(parent)?;
    // Cloned nodes may share a machine id, so the id counts only where no other node can have made the claim.
    let machine = match shared_filesystem(&parent.canonicalize()?) {
        None => format!("{:016x}", stable_hash(std::fs::read_to_string("/etc/machine-id").unwrap_or_default())),
        Some(_) => "shared".into(),
    };
    match symlink(format!("{host}/{machine}"), claim).map_err(Error::from) {
        Err(error) if error.errno == Errno::EXIST => {
            let first = std::fs::read_link(claim)?;
            // A laptop or a container keeps its store when its host name changes.
            Ok(first.starts_with(host) || (machine != "shared" && first.ends_with(machine)))
        }
        // A store on a full drive must still mount.
        Err(error) if matches!(error.errno, Errno::NOSPC | Errno::DQUOT) => Ok(true),
        other => other.map(|()| true),
    }
}
