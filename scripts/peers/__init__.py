"""kvrack against its peers. scripts/bench-peers sets the environment up and runs this."""
