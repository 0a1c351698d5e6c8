# The config of the unit and of the image. docs/server.md says how to install each.
state_dir: /var/lib/kvrack
server:
  socket: /run/kvrack/kvrack.sock
  socket_group: kvrack      # its members can read and clear every tenant's chunks
  http: "127.0.0.1:9470"    # the image listens on all of its container's addresses instead
tiers:
  - type: cpu
    capacity: 4GiB          # raise the memory limit of the unit or the container with it
  - type: disk
    capacity: 32GiB
    options: {path: /var/cache/kvrack}
