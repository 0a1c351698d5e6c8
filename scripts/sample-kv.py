#!/usr/bin/env python3
"""Writes the bf16 KV that SmolLM2-135M-Instruct computes for the start of kvrack's LICENSE.

Run it in the environment of scripts/python-env. The file is a run of chunks with no header. Each
has the axes layer, key or value, token, head and channel, and takes 23,040 bytes for a token.
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REVISION = "12fd25f77366fa6b3b4b768ec3050bf629380bac"
TEXT = Path(__file__).parent.parent / "LICENSE"
PROMPT_TOKENS = 2048
CHUNK_TOKENS = 256


def compute() -> torch.Tensor:
    """The KV of the whole prompt, with the axes of a chunk."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, revision=REVISION)
    model = AutoModelForCausalLM.from_pretrained(MODEL, revision=REVISION, dtype=torch.bfloat16)
    text = " ".join(TEXT.read_text("utf-8").split())
    tokens = tokenizer(text, return_tensors="pt").input_ids[:, :PROMPT_TOKENS]
    with torch.inference_mode():
        layers = model.model(tokens, use_cache=True).past_key_values.layers
    return torch.stack([torch.cat([it.keys, it.values]) for it in layers]).transpose(2, 3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="the file to write")
    parser.add_argument(
        "--last", type=int, default=PROMPT_TOKENS, metavar="N", help="keep only the last N tokens"
    )
    args = parser.parse_args()
    if not 1 <= args.last <= PROMPT_TOKENS:
        parser.error(f"--last takes 1 to {PROMPT_TOKENS}")
    with args.output.open("wb") as output:
        for chunk in compute()[:, :, -args.last :].split(CHUNK_TOKENS, dim=2):
            output.write(chunk.contiguous().view(torch.uint8).numpy().tobytes())


if __name__ == "__main__":
    main()
