//! The C tables between kvrack and its plugins.
