//! Exports a backend as a kvrack plugin.
