# The disk backend, opened from its shared library instead of linked in. Try it with:
#   cargo build --release -p kvrack-plugin-disk
#   cargo run --release -- replay --config examples/configs/disk-plugin.yaml
tiers:
  - type: cpu
    capacity: 64MiB
  - library: ../../target/release/libkvrack_disk.so # paths start at this file
    capacity: 4GiB
    options:
      path: ../../target/example-chunks
