"""The `kvrack` command."""

import signal
import sys

from kvrack._native import run_command


def main() -> int:
    """Runs the command, and gives its exit status."""
    # Python's handler only sets a flag, which nothing would look at until the command has ended.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    return run_command(["kvrack", *sys.argv[1:]])


if __name__ == "__main__":
    sys.exit(main())
