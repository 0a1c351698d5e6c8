# Gives the node's folders to the server's user. The kubelet makes them for root, and fsGroup does
# not apply to them. Each argument is MODE:FOLDER.
set -eu
for argument; do
  mode=${argument%%:*} folder=${argument#*:}
  owner=$(stat -c %u "$folder")
  if [ "$owner" = 9470 ]; then
    continue
  fi
  # A slip in a path must not take another program's folder from it.
  if [ "$owner" != 0 ] || ! files=$(ls -A "$folder") || [ -n "$files" ]; then
    echo "$folder is not kvrack's on this node: it has files, or belongs to another user." \
      "Name a new folder, or give this one and its files to user 9470." >&2
    exit 1
  fi
  chmod "$mode" "$folder"
  chown 9470:9470 "$folder"
done
