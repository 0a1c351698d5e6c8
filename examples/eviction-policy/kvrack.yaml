# Room for 16 chunks. Try it in this folder with `cargo run`, and again with `eviction: lru`.
pool: {staging: 16MiB}
tiers:
  - type: cpu
    capacity: 64KiB
    eviction: fewest-hits
