//! The on-disk format and its allocator, over an I/O engine.
