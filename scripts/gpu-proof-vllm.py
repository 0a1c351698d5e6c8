#!/usr/bin/env python3
"""Checks that kvrack is exact and fast under vLLM on a GPU. docs/vllm.md says how to run it."""

import sys
from pathlib import Path

# A kvrack that is installed comes first. scripts/build-module makes the checkout's own usable.
sys.path.append(str(Path(__file__).resolve().parents[1] / "python"))

if __name__ == "__main__":
    from gpu_proof_vllm.command import main

    sys.exit(main())
