//! Which of NIXL's plugins moves the bytes, with what parameters, and how it has to be driven.

use std::{collections::BTreeMap, path::Path};

use kvrack_backend::{ALIGNMENT, Error, Options, Result};
use serde_json::Value;

const LONGEST_PIECE: u64 = 4 << 20;
const DEEPEST: u64 = 64;
const MOST_PARAMS: usize = 256;

#[derive(Clone)]
pub(crate) struct Plugin {
    pub(crate) name: String,
    pub(crate) params: BTreeMap<String, String>,
    /// Requests in flight in each direction.
    pub(crate) depth: usize,
    /// The bytes of one request. A longer payload is cut, so that the device works on all of it.
    pub(crate) piece_len: usize,
    /// Whether it is known to fail a request that moved too few bytes.
    pub(crate) counts_bytes: bool,
}

impl Plugin {
    pub(crate) fn read(name: &str, params: &Value) -> Result<Self> {
        let mut options = Options::new("options.params", params, Path::new(""))?;
        let (mut depth, mut piece_len) = (DEEPEST, LONGEST_PIECE);
        let upper = name.to_ascii_uppercase();
        match upper.as_str() {
            "POSIX" => {
                check_queue(&mut options)?;
                options.integer("kernel_queue_size", 256, 16..=1024)?;
                depth = options.integer("ios_pool_size", 256, 64..=65536)? / 2;
            }
            "GDS" => {
                // A request takes one of the plugin's batches, and fails if none is left.
                depth = options.integer("batch_pool_size", 16, 2..=1024)? / 2;
                options.integer("batch_limit", 128, 1..=128)?;
                let block = ALIGNMENT as u64;
                let longest = options.integer("max_request_size", 16 << 20, block..=16 << 20)?;
                piece_len = piece_len.min(longest - longest % block);
            }
            // Its threads block, so there have to be enough for the device and not for the CPU.
            "GDS_MT" => drop(options.integer("thread_count", 8, 1..=1024)?),
            // Only loading it would show that, and a process that has loaded it can crash at exit.
            "UCX" => return Err(moves_no_files(&upper)),
            _ => return Self::pass_through(name, params, options),
        }
        let params = options.finish()?.into_iter().map(|(key, value)| (key, value.to_string()));
        Ok(Self {
            counts_bytes: upper != "GDS",
            name: upper,
            params: params.collect(),
            depth: depth.min(DEEPEST) as usize,
            piece_len: piece_len as usize,
        })
    }

    fn pass_through(name: &str, written: &Value, mut options: Options<'_>) -> Result<Self> {
        let mut params = BTreeMap::new();
        for (count, key) in written.as_object().iter().flat_map(|it| it.keys()).enumerate() {
            if count == MOST_PARAMS {
                return Err(options.error(key, format!("over the limit of {MOST_PARAMS} keys")));
            }
            params.extend(options.text(key.trim())?.map(|value| (key.trim().to_owned(), value)));
        }
        let piece_len = LONGEST_PIECE as usize;
        Ok(Self { name: name.to_owned(), params, depth: 8, piece_len, counts_bytes: false })
    }

    pub(crate) fn uses_cufile(&self) -> bool {
        matches!(self.name.as_str(), "GDS" | "GDS_MT")
    }

    /// Nothing says which parameters of an unknown plugin are secrets, so all of them are hidden.
    pub(crate) fn shown_params(&self) -> Value {
        let is_known = self.name == "POSIX" || self.uses_cufile();
        let show = |(key, value): (_, &String)| {
            (String::clone(key), if is_known { value.as_str() } else { "<hidden>" }.to_owned())
        };
        self.params.iter().map(show).collect()
    }
}

/// Names one queue, since the plugin's own choice may be the one that does not recover.
fn check_queue(options: &mut Options<'_>) -> Result<()> {
    if options.bool("use_posix_aio", false)? {
        let problem = "this queue stays broken after one failed read or write; \
                       remove the key, or set use_uring in its place";
        return Err(options.error("use_posix_aio", problem));
    }
    let uring = options.bool("use_uring", false)?;
    match options.bool("use_aio", !uring)? == uring {
        true => Err(options.error("use_aio", "exactly one of use_aio and use_uring must be true")),
        false => Ok(()),
    }
}

pub(crate) fn moves_no_files(name: &str) -> Error {
    Error::config(format!(
        "options.plugin: NIXL's {name} plugin does not move data between RAM and files; \
         use POSIX, GDS or GDS_MT"
    ))
}
