//! Real MinIO and Valkey on loopback, and a proxy that fails on demand.
