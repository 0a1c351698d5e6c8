//! Opens a kvrack plugin as a backend.
