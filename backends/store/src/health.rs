//! Whether one of a store's several folders works, and when to find out. It is plain data.

use std::{io, time::Duration};

use rustix::io::Errno;
use tokio::time::Instant;

/// How long a folder that has failed is left alone.
const PAUSE: Duration = Duration::from_secs(10);
/// A folder that does not answer is given up after this many deadlines. By default that outlasts the
/// 30 seconds after which the kernel resets an NVMe drive.
pub(crate) const STALL_DEADLINES: u32 = 16;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Condition {
    #[default]
    InUse,
    /// Since then, a transfer has been overdue. Its records stay, but cannot be read.
    Stalled(Instant),
    /// It last failed then, and has no records.
    Failed(Instant),
}

#[derive(Default)]
pub(crate) struct Health {
    pub(crate) condition: Condition,
    /// Whether it has had an error since its last probe.
    pub(crate) is_suspect: bool,
    /// Its overdue transfers that have not ended.
    pub(crate) late: usize,
    pub(crate) is_being_probed: bool,
    /// Counts its batches that have ended.
    pub(crate) ended: u64,
}

pub(crate) enum Action {
    Probe,
    GiveUp,
}

impl Health {
    /// What is due `now`. A stalled folder is given up after `limit`.
    pub(crate) fn next_action(&mut self, now: Instant, limit: Duration) -> Option<Action> {
        let is_due = match self.condition {
            Condition::InUse => self.is_suspect,
            Condition::Stalled(since)
                if now >= since + limit && (self.late > 0 || self.is_being_probed) =>
            {
                self.condition = Condition::Failed(now);
                return Some(Action::GiveUp);
            }
            Condition::Stalled(_) => true,
            Condition::Failed(at) => now >= at + PAUSE,
        };
        if !is_due || self.late > 0 || self.is_being_probed {
            return None;
        }
        (self.is_suspect, self.is_being_probed) = (false, true);
        Some(Action::Probe)
    }
}

/// Whether an error is that of a drive, or of a file system that has found damage.
pub(crate) fn is_broken(error: &io::Error) -> bool {
    let broken =
        [Errno::IO, Errno::NODEV, Errno::NXIO, Errno::NODATA, Errno::UCLEAN, Errno::BADMSG];
    Errno::from_io_error(error).is_some_and(|errno| broken.contains(&errno))
}

pub(crate) fn out_of_use() -> io::Error {
    io::Error::other("its drive has failed or does not answer")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stall_is_probed_if_it_ends_and_else_given_up_and_probed_after_a_pause() {
        let (start, second) = (Instant::now(), Duration::from_secs(1));
        let stalled =
            |late| Health { condition: Condition::Stalled(start), late, ..Health::default() };
        // The process itself may have been stopped for that long.
        assert!(matches!(stalled(0).next_action(start + PAUSE, second), Some(Action::Probe)));

        let mut health = stalled(1);
        assert!(health.next_action(start, second).is_none());
        assert!(matches!(health.next_action(start + second, second), Some(Action::GiveUp)));
        assert!(health.next_action(start + 2 * PAUSE, second).is_none());
        health.late = 0;
        assert!(health.next_action(start + PAUSE, second).is_none());
        assert!(matches!(health.next_action(start + 2 * PAUSE, second), Some(Action::Probe)));
        assert!(health.next_action(start + 2 * PAUSE, second).is_none());
    }
}
