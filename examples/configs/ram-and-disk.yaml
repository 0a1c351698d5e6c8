# RAM in front of a local disk. Try it with:
#   kvrack replay --config examples/configs/ram-and-disk.yaml
tiers: # fastest first
  - type: cpu
    capacity: 256MiB
  - type: disk
    capacity: 4GiB
    options:
      path: ~/.cache/kvrack-example
