//! The pool: host memory that every chunk passes through.
