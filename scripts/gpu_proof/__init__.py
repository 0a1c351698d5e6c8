"""The code behind scripts/gpu-proof.py."""
