//! How far real KV compresses.
//!
//! `smollm2.kv` is the bf16 KV of 16 tokens, in all 30 layers. It was computed by Hugging Face's
//! SmolLM2-135M-Instruct (Apache-2.0) for the text of the Apache License:
//!
//! ```sh
//! "$(scripts/python-env)/bin/python" scripts/sample-kv.py core/chunk/tests/codec/smollm2.kv --last 16
//! ```

use crate::rig::{Mode, assert_decodes, encode, meta};

const KV: &[u8] = include_bytes!("smollm2.kv");

#[test]
fn smollm2s_kv_shrinks_at_least_1_4_times_with_and_without_encryption() {
    for mode in Mode::all().filter(|mode| mode.compresses) {
        let (codec, meta) = (mode.codec(), meta(KV.len()));
        let record = encode(&codec, &meta, KV);
        let ratio = KV.len() as f64 / record.payload.len() as f64;
        println!("{mode:?}: {ratio:.3}");
        assert!(ratio >= 1.4, "{mode:?}: {ratio:.3}");
        assert_decodes(&codec, &meta, &record, KV);
    }
}
