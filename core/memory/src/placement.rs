//! Which physical pages back the pool: their size and their NUMA node.

use std::{fs, path::Path, ptr, sync::LazyLock};

use kvrack_backend::{ALIGNMENT, Error, Result};

pub(crate) const HUGE_PAGE: u64 = 2 << 20;

/// Where the pool's pages lie on a machine with several NUMA nodes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Numa {
    /// Each chunk on the node of the client that stores or loads it, as far as that has room.
    #[default]
    Auto,
    /// Wherever the process's own memory policy puts them.
    Off,
    /// On this node.
    Node(u32),
}

/// The pool's options, resolved against this machine.
#[derive(Clone, Debug)]
pub(crate) struct Paging {
    /// Whether to ask for reserved huge pages before ordinary ones.
    pub(crate) huge: bool,
    /// Whether the config demands them.
    demands_huge: bool,
    /// Whether to let the kernel make huge pages out of ordinary ones.
    pub(crate) transparent: bool,
    /// The nodes that a segment may lie on. None leaves it to the kernel.
    pub(crate) nodes: Vec<u32>,
}

impl Paging {
    pub(crate) fn resolve(hugepages: Option<bool>, numa: Numa, capacity: u64) -> Result<Self> {
        let present = nodes();
        let nodes = match numa {
            Numa::Auto if present.len() > 1 => usable(present),
            Numa::Auto | Numa::Off => Vec::new(),
            Numa::Node(node) if present.contains(&node) => vec![node],
            Numa::Node(node) => {
                return Err(Error::config(format!(
                    "pool.numa: this machine has no node {node}; choose one of {present:?}, or auto"
                )));
            }
        };
        let paging = Self {
            huge: hugepages.unwrap_or_else(|| free_huge_pages() > 0),
            demands_huge: hugepages == Some(true),
            transparent: hugepages != Some(false),
            nodes,
        };
        paging.check_free(capacity).map(|()| paging)
    }

    /// Fails if huge pages are demanded, and too few are free for `bytes`.
    pub(crate) fn check_free(&self, bytes: u64) -> Result<()> {
        let (free, needed) = (free_huge_pages(), bytes.div_ceil(HUGE_PAGE));
        if self.demands_huge && free < needed {
            return Err(Error::config(format!(
                "pool.hugepages: the pool needs {needed} huge pages of 2 MiB and {free} are free; \
                 raise vm.nr_hugepages, or set it to auto"
            )));
        }
        Ok(())
    }

    /// A segment's length is a multiple of this.
    pub(crate) fn granule(&self) -> u64 {
        if self.huge { HUGE_PAGE } else { ALIGNMENT as u64 }
    }
}

/// The node that the calling thread runs on, if the machine has several.
#[allow(unsafe_code)]
pub fn current_node() -> Option<u32> {
    static HAS_SEVERAL: LazyLock<bool> = LazyLock::new(|| nodes().len() > 1);
    let (mut node, unused) = (0_u32, ptr::null_mut::<u32>());
    // SAFETY: it writes one integer.
    (*HAS_SEVERAL && unsafe { libc::syscall(libc::SYS_getcpu, unused, &raw mut node, unused) } == 0)
        .then_some(node)
}

fn free_huge_pages() -> u64 {
    let read = |name| {
        let path = Path::new("/sys/kernel/mm/hugepages/hugepages-2048kB").join(name);
        fs::read_to_string(path).ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0_u64)
    };
    read("free_hugepages").saturating_sub(read("resv_hugepages"))
}

/// Leaves out the nodes that this process may not use, and those with no CPU, which are the memory
/// of a device or far from all of them.
fn usable(mut nodes: Vec<u32>) -> Vec<u32> {
    let read = |path: &str| fs::read_to_string(path).unwrap_or_default();
    let has_cpus =
        |node| !read(&format!("/sys/devices/system/node/node{node}/cpulist")).trim().is_empty();
    let status = read("/proc/self/status");
    let mask = status.lines().find_map(|line| line.strip_prefix("Mems_allowed:"));
    nodes.retain(|&node| has_cpus(node) && mask.is_none_or(|mask| has_bit(mask, node)));
    nodes
}

/// The kernel writes a mask in hexadecimal, with commas.
fn has_bit(mask: &str, bit: u32) -> bool {
    let mut digits = mask.chars().rev().filter_map(|digit| digit.to_digit(16));
    digits.nth(bit as usize / 4).is_some_and(|digit| digit >> (bit % 4) & 1 == 1)
}

fn nodes() -> Vec<u32> {
    let entries = fs::read_dir("/sys/devices/system/node").into_iter().flatten().flatten();
    let mut nodes: Vec<u32> = entries
        .filter_map(|entry| entry.file_name().to_str()?.strip_prefix("node")?.parse().ok())
        .collect();
    nodes.sort_unstable();
    nodes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mask_of_nodes_is_read_from_its_end() {
        let nodes = Vec::from_iter((0..70).filter(|node| has_bit("\t00000001,000000a2", *node)));
        assert_eq!(nodes, [1, 5, 7, 32]);
    }
}
