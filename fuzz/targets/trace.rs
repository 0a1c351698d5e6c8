//! A trace, as `plan` reads and simulates it.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    kvrack_fuzz::command("kvrack plan --policy lru,learned --capacity-chunks 2", input);
});
