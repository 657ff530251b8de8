//! cuFile's codes and byte counts, turned into errors.

use crate::base::error::{Errno, Error, Result, errno_or_io};

/// cuFile's own codes lie above this, and errnos below.
const FIRST_CODE: i64 = 5000;

pub fn from_code(code: i64) -> Error {
    if code <= FIRST_CODE {
        return errno_or_io(code).into();
    }
    let meaning = match code {
        5001 => "nvidia-fs is not loaded and compatibility mode is off",
        5002 | 5003 | 5022 => "a value is invalid or out of range",
        5004 | 5005 => "the version of nvidia-fs does not match",
        5007 | 5009 => "this platform or GPU is not supported",
        5008 | 5018 | 5034 => "this file or filesystem is not supported",
        5011 => "a CUDA call failed",
        5016 | 5036 => "GPU memory could not be pinned",
        5017 => "access beyond the registered buffer",
        5019 | 5020 => "the file's open flags are not supported",
        5023 | 5028 => "already registered",
        5027 => "the file is not registered, as happens without /run/udev",
        5031 => "the file cannot be opened again by its name",
        5038 => "stream-ordered calls are not supported",
        _ => "see cufile.h",
    };
    Error::io(format!("cuFile error {code} ({meaning})"))
}

/// A failure is -1 with an errno, -1 with a cuFile code in errno, or a negated code.
pub fn byte_count(returned: isize, errno: i32) -> Result<u64> {
    match returned {
        0.. => Ok(returned as u64),
        // When cuFile splits a request among its threads, any failure comes back as EPERM.
        -1 if errno == libc::EPERM => Err(Errno::IO.into()),
        -1 => Err(from_code(i64::from(errno).abs())),
        _ => Err(from_code((returned as i64).saturating_neg())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_all_three_error_forms() {
        assert_eq!(byte_count(4096, libc::EIO).unwrap(), 4096);
        assert_eq!(byte_count(-1, libc::ENOSPC).unwrap_err().errno, Errno::NOSPC);
        assert!(byte_count(-1, 5017).unwrap_err().to_string().contains("5017"));
        assert!(byte_count(-5008, 0).unwrap_err().to_string().contains("5008"));
    }

    #[test]
    fn nonsense_is_an_io_error() {
        for (returned, errno) in [(-1, 0), (-1, libc::EPERM), (-1, 4500), (-1, i32::MIN), (-9999, 0), (isize::MIN, 0)] {
            assert_eq!(byte_count(returned, errno).unwrap_err().errno, Errno::IO);
        }
    }
}
