//! A config file, and after a zero byte a variable that overrides it. Nothing is opened.
#![no_main]

use kvrack::Config;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut parts = input.rsplitn(2, |byte| *byte == 0).collect::<Vec<_>>();
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, parts.pop().unwrap()).unwrap();
    let variable = parts.pop().and_then(|it| str::from_utf8(it).ok()?.split_once('='));
    if let Err(error) = Config::load_with(Some(file.path()), variable) {
        assert_eq!(error.kind(), kvrack::ErrorKind::Config, "{error}");
    }
});
