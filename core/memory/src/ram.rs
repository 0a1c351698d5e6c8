//! How much RAM this process may use, by the host and by its cgroups.

use std::{
    fs,
    path::{Path, PathBuf},
};

/// The memory that this process may use: the host's, or its cgroup's limit if that is less.
pub fn memory_limit() -> Option<u64> {
    limit_under(Path::new("/"))
}

/// What this process could still fill without being killed or throttled for it.
pub(crate) fn available() -> Option<u64> {
    available_under(Path::new("/"))
}

fn limit_under(root: &Path) -> Option<u64> {
    let host = meminfo(&read(root.join("proc/meminfo")), "MemTotal:");
    groups(root).iter().map(|group| group.limit).chain(host).min()
}

fn available_under(root: &Path) -> Option<u64> {
    let host = read(root.join("proc/meminfo"));
    // Version 1 writes "no limit" as a huge number, and a group's statistics are slow to read.
    let total = meminfo(&host, "MemTotal:").unwrap_or(u64::MAX);
    let binding = groups(root).into_iter().filter(|group| group.limit < total);
    binding.map(|group| group.room()).chain(meminfo(&host, "MemAvailable:")).min()
}

/// What a version of cgroups calls things.
struct Names {
    mount: &'static str,
    /// The least of them binds.
    limits: &'static [&'static str],
    usage: &'static str,
    cache: [&'static str; 2],
}

const V1: Names = Names {
    mount: "sys/fs/cgroup/memory",
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};

const V2: Names = Names {
    mount: "sys/fs/cgroup",
    // Past `memory.high` the kernel does not kill, but it stalls every allocation.
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

/// A cgroup that has a limit.
struct Group {
    dir: PathBuf,
    names: &'static Names,
    limit: u64,
}

impl Group {
    /// Cached files count as room, since the kernel drops them before it kills.
    fn room(&self) -> u64 {
        let stat = read(self.dir.join("memory.stat"));
        let cache = self.names.cache.iter().filter_map(|name| field(&stat, name)).sum();
        let usage = number(self.dir.join(self.names.usage)).unwrap_or(0);
        self.limit.saturating_sub(usage.saturating_sub(cache))
    }
}

fn groups(root: &Path) -> Vec<Group> {
    let mut groups = Vec::new();
    for line in read(root.join("proc/self/cgroup")).lines() {
        let (names, own) = match line.splitn(3, ':').collect::<Vec<_>>()[..] {
            [_, "", own] => (&V2, own),
            [_, controllers, own] if controllers.split(',').any(|it| it == "memory") => (&V1, own),
            _ => continue,
        };
        // Every ancestor's limit binds. A container sees its own group at the top of the mount.
        groups.extend(Path::new(own.trim_start_matches('/')).ancestors().filter_map(|group| {
            let dir = root.join(names.mount).join(group);
            let limit = names.limits.iter().filter_map(|name| number(dir.join(name))).min()?;
            Some(Group { limit, dir, names })
        }));
    }
    groups
}

fn read(path: PathBuf) -> String {
    fs::read_to_string(path).unwrap_or_default()
}

fn number(path: PathBuf) -> Option<u64> {
    read(path).trim().parse().ok()
}

/// The number on the line whose first word is `name`.
fn field(text: &str, name: &str) -> Option<u64> {
    let mut lines = text.lines().map(str::split_whitespace);
    lines
        .find_map(|mut words| words.next().filter(|it| *it == name).and(words.next()))?
        .parse()
        .ok()
}

fn meminfo(text: &str, name: &str) -> Option<u64> {
    field(text, name)?.checked_mul(1024)
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn with(files: &[(&str, &str)], ask: fn(&Path) -> Option<u64>) -> Option<u64> {
        let root = tempfile::tempdir().unwrap();
        let host = ("proc/meminfo", "MemTotal:    8388608 kB\nMemAvailable:    4194304 kB\n");
        for (path, text) in [host].iter().chain(files) {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        ask(root.path())
    }

    fn limit_with(files: &[(&str, &str)]) -> Option<u64> {
        with(files, limit_under)
    }

    #[test]
    fn the_tightest_of_the_host_and_every_enclosing_cgroup_is_the_limit() {
        assert_eq!(limit_with(&[]), Some(8 * GIB));
        let v2 = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/app/memory.max", "max\n"),
            ("sys/fs/cgroup/pod/memory.max", "1073741824\n"),
        ];
        assert_eq!(limit_with(&v2), Some(GIB));
        let v1 = |limit| {
            limit_with(&[
                ("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/unseen\n"),
                ("sys/fs/cgroup/memory/memory.limit_in_bytes", limit),
            ])
        };
        assert_eq!(v1("2147483648\n"), Some(2 * GIB));
        assert_eq!(v1("9223372036854771712\n"), Some(8 * GIB));
    }

    #[test]
    fn memory_high_binds_as_memory_max_does() {
        for (max, high, limit) in [("max", "700", 700), ("900", "700", 700), ("900", "max", 900)] {
            let files = [
                ("proc/self/cgroup", "0::/app\n"),
                ("sys/fs/cgroup/app/memory.max", max),
                ("sys/fs/cgroup/app/memory.high", high),
                ("sys/fs/cgroup/app/memory.current", "100"),
            ];
            assert_eq!(limit_with(&files), Some(limit));
            assert_eq!(with(&files, available_under), Some(limit - 100));
        }
    }

    #[test]
    fn a_cgroup_leaves_its_limit_less_what_it_cannot_drop() {
        assert_eq!(with(&[], available_under), Some(4 * GIB));
        let v2 = [
            ("proc/self/cgroup", "0::/pod/app\n"),
            ("sys/fs/cgroup/pod/memory.max", "1000\n"),
            ("sys/fs/cgroup/pod/memory.current", "900\n"),
            ("sys/fs/cgroup/pod/memory.stat", "file 500\ninactive_file 20\nactive_file 3\n"),
        ];
        assert_eq!(with(&v2, available_under), Some(123));
        let v1 = [
            ("proc/self/cgroup", "4:memory:/\n"),
            ("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000\n"),
            ("sys/fs/cgroup/memory/memory.usage_in_bytes", "900\n"),
            ("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 20\n"),
        ];
        assert_eq!(with(&v1, available_under), Some(120));
    }
}
