//! cuFile's codes as messages with their fixes.

use std::{ffi::c_int, fmt, io};

/// Every code of cuFile is above this, and every `errno` below.
const FIRST_CODE: c_int = 5000;
const SEE_THE_LOG: &str = "for more, set CUFILE_LOGFILE_PATH to a file";

/// `CUfileError_t`.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
#[must_use]
pub(crate) struct Status {
    pub(super) code: c_int,
    cuda: c_int,
}

impl Status {
    pub(super) const ALREADY_OPEN: c_int = 5026;

    pub(super) fn check(self) -> Result<(), Self> {
        if self.code == 0 { Ok(()) } else { Err(self) }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let meaning = match self.code {
            5001 | 5005 | 5007 | 5033 | 5049 => {
                "it has no driver and may not work without; load the nvidia-fs module, or use \
                 cuFile 1.20 or later with allow_compat_mode true in cufile.json"
            }
            5002 | 5003 => "a setting is wrong; correct cufile.json and the CUFILE_* variables",
            5004 => "the nvidia-fs module does not match it; install both from one CUDA release",
            5008 | 5018 | 5034 => {
                "it does not support this file system; choose a folder on ext4, XFS or another \
                 that cufile.json allows, or use a `disk` tier"
            }
            5009 => "it does not support this GPU; use a `disk` tier",
            5011 => {
                return write!(
                    f,
                    "cuFile error 5011: the CUDA driver failed with error {}; check that \
                     nvidia-smi works, since before 1.20 cuFile needs a GPU",
                    self.cuda
                );
            }
            5016 | 5036 => "it may pin no more; raise max_device_pinned_mem_size_kb in cufile.json",
            5017 => "the transfer reaches past the registered memory",
            5019 | 5020 => {
                "the file is not open for direct I/O; set options.direct to true, on a file system \
                 that allows it"
            }
            5023 => "other code in this process has registered this memory",
            5025 => "permission is denied; allow this user to use /dev/nvidia-fs* and the folder",
            5027 => {
                "it cannot tell which device the file is on, as happens without udev's database; \
                 in a container mount /run/udev read-only, or use a `disk` tier"
            }
            5028 => "other code in this process has registered this file descriptor",
            code => return write!(f, "cuFile error {code}; {SEE_THE_LOG}"),
        };
        write!(f, "cuFile error {}: {meaning}", self.code)
    }
}

/// What `cuFileRead` or `cuFileWrite` meant by `returned`. Its codes come negated, or in `errno`.
pub(super) fn count(returned: isize, errno: c_int) -> io::Result<usize> {
    let code = match returned {
        0.. => return Ok(returned.unsigned_abs()),
        -1 => errno.saturating_abs(),
        _ => c_int::try_from(returned.unsigned_abs()).unwrap_or(c_int::MAX),
    };
    Err(match code {
        // It turns the -1 of a system call into an `errno` of 1, and so loses the reason.
        0 | 1 => io::Error::other(format!(
            "cuFile gave no reason; check the disk's health and free space, and {SEE_THE_LOG}"
        )),
        ..FIRST_CODE => io::Error::from_raw_os_error(code),
        _ => io::Error::other(Status { code, cuda: 0 }.to_string()),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_code_is_understood_whether_it_is_returned_or_in_errno() {
        let says = |returned, errno| count(returned, errno).unwrap_err().to_string();
        assert!(says(-1, 5019).contains("options.direct"));
        assert_eq!(says(-5019, libc::ENOSPC), says(-1, 5019));
        assert!(says(-5999, 0).starts_with("cuFile error 5999; "));
        assert!(says(isize::MIN, 0).starts_with("cuFile error "));
        assert!(says(-1, libc::EPERM).contains("no reason"));
        assert_eq!(count(-1, libc::ENOSPC).unwrap_err().kind(), io::ErrorKind::StorageFull);
        assert_eq!(count(0, 5019).unwrap(), 0);
    }
}
