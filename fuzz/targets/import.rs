//! LMCache's YAML and `.env` files. An import creates nothing and connects to nothing.
#![no_main]

use libfuzzer_sys::Corpus;

libfuzzer_sys::fuzz_target!(|input: &[u8]| -> Corpus {
    // That setting would have it read any file of this machine.
    if String::from_utf8_lossy(input).to_lowercase().contains("config_file") {
        return Corpus::Reject;
    }
    kvrack_fuzz::command("kvrack import-lmcache", input);
    Corpus::Keep
});
