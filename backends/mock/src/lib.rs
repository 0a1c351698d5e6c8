//! The mock backend: latency, faults and gates for tests.
