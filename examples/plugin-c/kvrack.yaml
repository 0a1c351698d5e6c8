tiers:
  - library: ./libexample.so # paths start at this file
    capacity: 1GiB
    options: {buckets: 16384}
