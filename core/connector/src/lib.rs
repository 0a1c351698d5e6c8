//! Moves chunks between an engine's paged memory and the storage manager.
