# A small cache whose events go to a file. Try it in this folder with:
#   cargo build
#   kvrack replay --config kvrack.yaml --requests 100
tiers:
  - type: cpu
    capacity: 16MiB
listeners:
  - library: ../target/debug/libkvrack_events.so # paths start at this file
    options:
      path: ../target/events.jsonl
      hits: true # false leaves them out
