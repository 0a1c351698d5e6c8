//! A plugin-based store for the KV cache of LLMs.
