//! The suite that every kvrack backend must pass.
