"""Runs real vLLM engines with the connector. scripts/gpu-proof-vllm.py is the command."""
