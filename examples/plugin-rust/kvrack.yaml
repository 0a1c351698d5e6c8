# RAM over a folder that other hosts may mount too. Try it in this folder with:
#   cargo build
#   kvrack plugin test --config kvrack.yaml
#   kvrack replay --config kvrack.yaml --requests 100
#
# Mount NFS with `lookupcache=positive`, so that a host sees the new files of another at once. kvrack
# never evicts from shared storage, so bound it with `find FOLDER -type f -mmin +600 -delete`.
tiers:
  - type: cpu
    capacity: 64MiB
  - library: ../target/debug/libkvrack_files.so # paths start at this file
    options:
      path: ../target/shared-chunks
      private: true # false leaves the modes to the umask, for hosts that run as different users
