//! The `cpu` backend as `libkvrack_cpu.so`.
#![forbid(unsafe_code)]

kvrack_sdk::export!(kvrack_cpu::CpuFactory);
