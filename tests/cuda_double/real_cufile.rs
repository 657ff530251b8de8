//! The production cuFile bindings against NVIDIA's own library, which without a GPU works on host buffers.
//!
//! `tests/unit/test_real_cufile.py` runs them, or says why it cannot.

use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::process::Command;
use std::sync::Arc;
use std::{env, fs};

use rustix::fs::{Mode, OFlags};

use super::cufile::Cufile;
use crate::base::size::MIB;
use crate::engine::SharedMemory;
use crate::gpu::protocol::CompatMode;
use crate::gpu::{CopyDirection, GpuOptions};

const LIBRARY_DIR: &str = "SPILLFS_TEST_CUFILE_DIR";
/// Set only in the copy of the test that runs inside the namespace.
const SCRATCH_DIR: &str = "SPILLFS_TEST_CUFILE_SCRATCH";
const LEN: usize = 3 << 20;

/// cuFile registers a file only if udev describes its device.
const WITH_UDEV_DATA: &str = r#"
    mount -t tmpfs tmpfs /run
    mkdir -p /run/udev/data
    printf 'E:ID_FS_USAGE=filesystem\nE:ID_FS_TYPE=ext4\n' > "/run/udev/data/b$0"
    exec "$@"
"#;

#[test]
#[ignore = "needs root and cuFile; tests/unit/test_real_cufile.py runs it"]
fn the_bindings_work_with_the_real_library() {
    in_a_process_of_its_own("the_bindings_work_with_the_real_library", exercise_bindings);
}

#[test]
#[ignore = "needs root and cuFile; tests/unit/test_real_cufile.py runs it"]
fn the_real_library_can_be_forbidden_its_compatibility_mode() {
    in_a_process_of_its_own("the_real_library_can_be_forbidden_its_compatibility_mode", |_| {
        let opened = Cufile::open(&GpuOptions::default(), CompatMode::Forbidden, &mut Vec::new());
        match opened.and_then(Cufile::properties) {
            Ok(properties) => assert_eq!(properties.describe()["compat_allowed"], false),
            // It has nothing else to offer.
            Err(error) => assert!(error.to_string().contains("cuFileDriverOpen"), "{error}"),
        }
    });
}

fn in_a_process_of_its_own(test: &str, work: fn(&Path)) {
    if let Some(scratch) = env::var_os(SCRATCH_DIR) {
        return work(Path::new(&scratch));
    }
    let library_dir = env::var_os(LIBRARY_DIR).expect(LIBRARY_DIR);
    let program = env::current_exe().unwrap();
    let scratch = tempfile::tempdir_in(program.parent().unwrap()).unwrap();
    let device = fs::metadata(&scratch).unwrap().dev();
    let build = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cuda_double/build.sh");
    assert!(Command::new("timeout").args(["120", build]).arg(scratch.path()).status().unwrap().success());

    let (_, module) = module_path!().split_once("::").unwrap();
    let output = Command::new("timeout")
        .args(["--signal=KILL", "60", "unshare", "--mount", "--propagation=private", "sh", "-ec", WITH_UDEV_DATA])
        .arg(format!("{}:{}", rustix::fs::major(device), rustix::fs::minor(device)))
        .arg(program)
        .args(["--ignored", "--exact", &format!("{module}::{test}")])
        .current_dir(&scratch)
        .env(SCRATCH_DIR, scratch.path())
        .env("LD_LIBRARY_PATH", fs::canonicalize(library_dir).unwrap())
        .env("LD_PRELOAD", scratch.path().join("proc_modules.so"))
        .output()
        .unwrap();
    let said = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success() && said.contains("1 passed"), "{}\n{said}", output.status);
}

fn exercise_bindings(scratch: &Path) {
    let (cufile_poll_threshold, cufile_direct_io_size) = (Some(MIB), Some(2 * MIB));
    let options = GpuOptions { cufile_poll_threshold, cufile_direct_io_size, ..GpuOptions::default() };
    let mut notices = Vec::new();
    let cufile = Cufile::open(&options, CompatMode::AsConfigured, &mut notices).unwrap();
    assert_eq!(notices, [""; 0]);
    let properties = cufile.properties().unwrap();
    let described = properties.describe();
    assert_eq!((&described["poll"], &described["direct_io_size"]), (&true.into(), &(2 * MIB).into()));
    assert_eq!(described["poll_threshold"], MIB);
    if !Path::new("/proc/driver/nvidia").exists() {
        assert!(!properties.supports_gpudirect() && !properties.guarantees_gpudirect());
    }

    let memory = Arc::new(SharedMemory::create(2 * LEN).unwrap().0);
    let buffer = cufile.register_buffer(memory.clone()).unwrap();
    let second = cufile.register_buffer(memory.clone()).err().unwrap();
    assert!(second.to_string().contains("5023"), "{second}");

    // The store's own flags, which cuFile would refuse.
    let flags = OFlags::CREATE | OFlags::RDWR | OFlags::DIRECT | OFlags::NOFOLLOW | OFlags::NOATIME;
    let path = scratch.join("tensor");
    let backing = rustix::fs::open(&path, flags, Mode::RUSR | Mode::WUSR).unwrap();
    let data: Vec<u8> = std::iter::repeat_with(|| fastrand::u8(..)).take(LEN).collect();
    memory.copy_in(4096, &data);
    let writer = cufile.register_file(&backing, CopyDirection::FromGpu).unwrap();
    writer.transfer(8192, (&buffer, 4096), LEN as u64).unwrap();
    drop(writer);
    assert!(fs::read(&path).unwrap()[8192..] == data);

    let reader = cufile.register_file(&backing, CopyDirection::ToGpu).unwrap();
    let mut read = vec![0; LEN];
    memory.copy_in(LEN, &read);
    reader.transfer(8192, (&buffer, LEN as u64), LEN as u64).unwrap();
    memory.copy_out(LEN, &mut read);
    assert!(read == data);

    let early_end = reader.transfer(LEN as u64, (&buffer, 0), MIB).unwrap_err();
    assert!(early_end.to_string().contains(&format!("past byte {}", LEN + 8192)), "{early_end}");
    let negative_offset = reader.transfer(1 << 63, (&buffer, 0), 4096).unwrap_err();
    assert!(negative_offset.to_string().contains("5022"), "{negative_offset}");

    drop(buffer);
    cufile.register_buffer(memory).unwrap();
}
