//! What went wrong, and what to do about it.

use std::fmt;

use kvrack_kernels::Refusal;

/// A result whose error is this crate's.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// This process has no driver that it can use.
    NoDriver,
    /// The arguments cannot be right.
    Refused,
    /// A call of the driver gave this `CUresult`.
    Call(u32),
}

/// A failure, with the fix in its message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    cause: Cause,
    message: String,
}

impl Error {
    pub(crate) fn new(cause: Cause, message: impl Into<String>) -> Self {
        Self { cause, message: message.into() }
    }

    pub(crate) fn of_call(function: &str, code: u32, name: &str) -> Self {
        let fix = match code {
            2 => "free some memory, for instance by giving the engine a smaller share of the GPU",
            3 => "CUDA does not survive a fork, so start workers with spawn",
            34 => "this libcuda is the toolkit's stub; take its folder off LD_LIBRARY_PATH",
            100 | 101 => "check nvidia-smi and CUDA_VISIBLE_DEVICES, and give a container its GPUs",
            35 | 36 | 222 => "upgrade the NVIDIA driver",
            209 | 218 => "kvrack needs a GPU of compute capability 7.0 or later",
            221 => "install libnvidia-ptxjitcompiler, which is part of the NVIDIA driver",
            201 | 400 => "give a live stream of the device that holds the pages",
            803 | 804 => "libcuda does not match the kernel's driver; reinstall it, or reboot",
            900..=908 => "do not store or load on a stream that is being captured into a graph",
            214 | 700 | 702 | 709 | 710 | 714..=719 => {
                "the device's context is lost; restart the process, and look for an Xid in dmesg"
            }
            _ => "check the GPU with nvidia-smi, and restart the process if it goes on",
        };
        Self::new(Cause::Call(code), format!("{function} failed with {name} ({code}); {fix}"))
    }

    /// What kind of thing went wrong.
    pub fn cause(&self) -> Cause {
        self.cause
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Self::new(Cause::Refused, refusal.to_string())
    }
}
