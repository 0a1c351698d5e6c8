//! The CUDA driver of the tests: the real one where there is a GPU, and a stand-in elsewhere.

pub use kvrack_stand_in_cuda::*;
