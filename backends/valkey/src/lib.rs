//! The valkey backend: chunks in a Valkey or Redis that hosts share.
