//! What this machine offers: its memory, its folders, and a default config that fits them.

use std::{
    env, fs,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
};

use kvrack_backend::{Error, Result, show_size};
pub use kvrack_memory::memory_limit;
use serde_json::{Value, json};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
/// The default of `pool.staging`.
pub(super) const STAGING: u64 = 256 * MIB;
/// What the engines of a host need, even if they keep no weights and no KV in its memory.
const ENGINE_RESERVE: u64 = 16 * GIB;
/// ext4's largest file is just under twice this, and network file systems report exabytes free.
const MAX_DISK: u64 = 8192 * GIB;

/// Fails with the arithmetic if the staging area and these `tiers` take more RAM than there is.
pub fn check_memory<'a>(staging: u64, tiers: impl Iterator<Item = (&'a str, u64)>) -> Result<()> {
    let (mut total, mut terms) = (staging, format!("pool.staging {}", show_size(staging)));
    for (name, capacity) in tiers {
        total = total.saturating_add(capacity);
        terms += &format!(" + tier {name:?} {}", show_size(capacity));
    }
    match memory_limit() {
        Some(limit) if total > limit => Err(Error::config(format!(
            "{terms} = {} of RAM, and the host or its cgroup allows {}; lower a capacity, which \
             counts once for the whole host",
            show_size(total),
            show_size(limit)
        ))),
        _ => Ok(()),
    }
}

/// A `cpu` tier and a `disk` tier in the user's cache folder.
pub(super) fn default_config() -> Value {
    let memory = memory_limit().unwrap_or(2 * GIB);
    let cpu = cpu_capacity(memory);
    let staging = power_of_two_within(memory / 8, 8 * MIB, STAGING);
    // With no home, the `~` makes the disk tier ask for a path.
    let path = user_dir("XDG_CACHE_HOME", ".cache").unwrap_or_else(|| "~/.cache/kvrack".into());
    let free = path.ancestors().find_map(|dir| rustix::fs::statvfs(dir).ok());
    let free = free.map_or(0, |space| space.f_bavail.saturating_mul(space.f_frsize));
    let disk = disk_capacity(free, allocated(&path, 2));
    let path = path.to_string_lossy().replace('$', "$$");
    json!({
        "pool": {"staging": format!("{staging}B")},
        "tiers": [
            {"type": "cpu", "capacity": format!("{cpu}B")},
            {"type": "disk", "capacity": format!("{disk}B"), "options": {"path": path}},
        ],
    })
}

/// Half of the memory that is left after a reserve for the engines, and an eighth of a small
/// machine. The tier takes memory only as it fills.
fn cpu_capacity(memory: u64) -> u64 {
    let half_of_the_rest = memory.saturating_sub(ENGINE_RESERVE) / 2 / GIB * GIB;
    half_of_the_rest.max(power_of_two_within(memory / 8, 8 * MIB, u64::MAX))
}

/// Half of the room. What the tier holds counts as room, so filling it does not shrink it,
/// and it is never cut below what it holds, so a run does not evict what the last one stored.
fn disk_capacity(free: u64, held: u64) -> u64 {
    let least = held.clamp(64 * MIB, MAX_DISK).next_power_of_two();
    power_of_two_within(free.saturating_add(held) / 2, least, MAX_DISK)
}

/// Rounding hides the small changes in a machine from one run to the next.
fn power_of_two_within(bytes: u64, least: u64, most: u64) -> u64 {
    1 << bytes.clamp(least, most).ilog2()
}

/// The space that the files in `dir` take, down to `depth` folders below it.
fn allocated(dir: &Path, depth: u32) -> u64 {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() && depth > 0 => allocated(&entry.path(), depth - 1),
        Ok(found) => found.blocks() * 512,
        Err(_) => 0,
    };
    entries.map(size).sum()
}

pub(super) fn working_dir() -> Result<PathBuf> {
    env::current_dir().map_err(|error| {
        Error::config(format!("the working folder is unusable: {error}; change to another"))
    })
}

pub(super) fn state_dir() -> Option<PathBuf> {
    user_dir("XDG_STATE_HOME", ".local/state")
}

/// The socket of a server whose config names none. Each user has their own.
pub fn default_socket() -> PathBuf {
    let runtime_dir = env::var_os("XDG_RUNTIME_DIR").map(PathBuf::from);
    let folder = match runtime_dir.filter(|dir| dir.is_absolute() && dir.is_dir()) {
        Some(dir) => dir.join("kvrack"),
        None => env::temp_dir().join(format!("kvrack-{}", rustix::process::geteuid().as_raw())),
    };
    folder.join("kvrack.sock")
}

pub(super) fn command_dir() -> Option<PathBuf> {
    Some(env::current_exe().ok()?.parent()?.to_owned())
}

/// `kvrack` in one of the XDG base folders, whose variables count only when they are absolute.
fn user_dir(variable: &str, in_home: &str) -> Option<PathBuf> {
    let named = env::var_os(variable).map(PathBuf::from).filter(|dir| dir.is_absolute());
    Some(named.or_else(|| Some(env::home_dir()?.join(in_home)))?.join("kvrack"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_ram_tier_grows_with_the_machine_and_leaves_the_engines_over_half() {
        let capacities = [1, 16, 24, 64, 256, 2048].map(|memory| cpu_capacity(memory * GIB));
        assert_eq!(capacities, [GIB / 8, 2 * GIB, 4 * GIB, 24 * GIB, 120 * GIB, 1016 * GIB]);
    }

    #[test]
    fn the_default_disk_tier_keeps_its_size_as_it_fills_and_never_drops_below_its_contents() {
        assert_eq!(disk_capacity(17 * GIB, 0), 8 * GIB);
        assert_eq!(disk_capacity(10 * GIB, 7 * GIB), 8 * GIB);
        assert_eq!(disk_capacity(GIB, 7 * GIB), 8 * GIB);
        assert_eq!(disk_capacity(3500 * GIB, 0), 1024 * GIB);
        assert_eq!(disk_capacity(u64::MAX, 0), MAX_DISK);
        assert_eq!(disk_capacity(0, 0), 64 * MIB);
    }
}
