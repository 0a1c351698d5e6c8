//! From a file to a plugin's entry points, with a plain message for each way that it can fail.
#![allow(unsafe_code)]

use std::{
    error::Error as _,
    fs::{self, File},
    io::{self, Read},
    mem::ManuallyDrop,
    os::unix::fs::MetadataExt,
    path::{self, Path},
};

use kvrack_abi::{self as abi, layout};
use kvrack_backend::{Error, Result};
use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

/// What a plugin exports.
pub(crate) struct Symbols {
    pub(crate) entry: abi::Entry,
    /// Only a plugin in Rust has it.
    pub(crate) layout: Option<layout::Describe>,
}

/// Loads a library for good: unloading one whose threads or destructors remain would crash.
pub(crate) fn open(path: &Path) -> Result<Symbols> {
    // Given a bare file name, the system would search its own folders instead.
    let named = path::absolute(path).map_err(unreadable)?;
    let path = fs::canonicalize(&named).map_err(unreadable)?;
    check_file(&path)?;
    check_writers(&path)?;
    // Whoever can replace a link on the way chooses the library.
    check_writers(&named)?;
    // Binding now turns a missing symbol into an error here, and not a crash at its first call.
    // SAFETY: this runs the library's initialisers. A plugin is trusted code.
    let library = unsafe { Library::open(Some(&path), RTLD_NOW | RTLD_LOCAL) }.map_err(|error| {
        let reason = error.source().map_or_else(|| error.to_string(), ToString::to_string);
        let reason = reason.trim_start_matches(&format!("{}: ", path.display()));
        Error::config(format!(
            "cannot be loaded: {reason}; install the libraries that it needs, or rebuild it for \
             this system"
        ))
    })?;
    let library = ManuallyDrop::new(library);
    // SAFETY: the interface fixes the type of each symbol, and the library stays loaded.
    let (entry, layout) = unsafe {
        (
            library.get::<Option<abi::Entry>>(abi::ENTRY_SYMBOL).ok().and_then(|symbol| *symbol),
            library.get::<Option<layout::Describe>>(layout::SYMBOL).ok().and_then(|symbol| *symbol),
        )
    };
    let entry = entry.ok_or_else(|| {
        Error::config(format!(
            "not a kvrack plugin, as it exports no function `{}`; name another file, or call \
             `kvrack_sdk::export!` in its source",
            abi::ENTRY_SYMBOL
        ))
    })?;
    Ok(Symbols { entry, layout })
}

/// Refuses what the system's loader would hang on (a pipe) or crash on (half a library).
fn check_file(path: &Path) -> Result<()> {
    let not_a_library = || Error::config("not a shared library; name the plugin's .so file");
    let metadata = fs::metadata(path).map_err(unreadable)?;
    let mut header = [0; 64];
    if !metadata.is_file() || metadata.len() < header.len() as u64 {
        return Err(not_a_library());
    }
    File::open(path).and_then(|mut file| file.read_exact(&mut header)).map_err(unreadable)?;
    if !header.starts_with(b"\x7fELF") {
        return Err(not_a_library());
    }
    match elf_len(&header) {
        Some(whole) if whole > metadata.len() => Err(Error::config(format!(
            "cut short, at {} of {whole} bytes; copy or build it again",
            metadata.len()
        ))),
        _ => Ok(()),
    }
}

/// Refuses a library whose code every user could replace: by writing it, or by renaming in a folder
/// above it that lacks the sticky bit.
fn check_writers(path: &Path) -> Result<()> {
    for place in path.ancestors() {
        let metadata = fs::metadata(place).map_err(unreadable)?;
        let is_sticky = metadata.is_dir() && metadata.mode() & 0o1000 != 0;
        if metadata.mode() & 0o002 != 0 && !is_sticky {
            let place = place.display();
            return Err(Error::config(format!(
                "every user can write to {place}, and so run code in this process; run `chmod o-w` \
                 on it, or move the plugin"
            )));
        }
    }
    Ok(())
}

/// Where the section table of a 64-bit little-endian ELF file ends. Linkers put it last.
fn elf_len(header: &[u8; 64]) -> Option<u64> {
    let number = |bytes: &[u8]| bytes.iter().rfold(0, |sum, &byte| sum << 8 | u64::from(byte));
    let (start, entry_len, entries) = (&header[40..48], &header[58..60], &header[60..62]);
    (header[4..6] == [2, 1])
        .then(|| number(start).saturating_add(number(entry_len) * number(entries)))
}

fn unreadable(error: io::Error) -> Error {
    Error::config(match error.kind() {
        io::ErrorKind::NotFound => "no such file; check the path, or build the plugin".to_owned(),
        _ => format!("cannot be read: {error}; check the path and its permissions"),
    })
}
