"""A model decodes from KV that another process has saved exactly as it does from its own."""

import hashlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from harness import Comparison, paired, timed

import kvrack
from gpu_proof.engine import BLOCK_TOKENS, Engine
from gpu_proof.machine import GIB, Machine, machine_for
from gpu_proof.report import PartReport
from gpu_proof.server import ram, serving

HEAD_SIZE, CHUNK_BLOCKS, DECODED_TOKENS = 64, 16, 4


class Llama:
    """On a GPU it has the shape of Llama 3.2 1B. Every process draws the same weights."""

    def __init__(self, machine: Machine, store: kvrack.Store) -> None:
        heads, self._blocks = machine.size((32, 512), (4, 32))
        config = transformers.LlamaConfig(
            vocab_size=1024,
            hidden_size=heads * HEAD_SIZE,
            intermediate_size=4 * heads * HEAD_SIZE,
            num_hidden_layers=heads // 2,
            num_attention_heads=heads,
            num_key_value_heads=heads // 4,
            head_dim=HEAD_SIZE,
            max_position_embeddings=16384,
        )
        torch.manual_seed(0)
        with torch.device(machine.device):
            self._model = transformers.LlamaForCausalLM(config).to(torch.bfloat16).eval()
            self._ids = torch.randint(1024, (1, self._blocks * BLOCK_TOKENS + 1))
            shape = (self._blocks + 1, BLOCK_TOKENS, heads // 4, 2 * HEAD_SIZE)
            self._pages = [torch.zeros(shape, dtype=torch.bfloat16) for _ in range(heads // 2)]
        self.tokens = self._ids[0].tolist()
        layers = [pages.transpose(1, 2) for pages in self._pages]
        self.engine = Engine(machine, store, layers, CHUNK_BLOCKS)

    def prefill(self) -> Any:
        """The KV of all tokens but the last."""
        return self._model(self._ids[:, :-1], use_cache=True, logits_to_keep=1).past_key_values

    def save(self, cache: Any) -> None:
        """The blocks lie in reverse, and are wiped afterwards."""
        for pages, layer in zip(self._pages, cache.layers, strict=True):
            by_token = torch.cat([layer.keys[0], layer.values[0]], -1).transpose(0, 1)
            pages[1:] = by_token.reshape(pages[1:].shape).flip(0)
        self.engine.save(self.tokens, range(self._blocks, 0, -1))
        for pages in self._pages:
            pages.zero_()

    def load(self) -> None:
        self.engine.load(self.tokens, range(1, self._blocks + 1))

    def paged_cache(self) -> Any:
        cache = transformers.DynamicCache(config=self._model.config)
        for number, pages in enumerate(self._pages):
            keys, values = pages[1:].flatten(0, 1).transpose(0, 1)[None].chunk(2, -1)
            cache.update(keys, values, number)
        return cache

    def decode(self, cache: Any) -> str:
        """A hash of the logits of a few greedy steps."""
        token, digest = self._ids[:, -1:], hashlib.sha256()
        for _ in range(DECODED_TOKENS):
            logits = self._model(token, past_key_values=cache).logits
            digest.update(logits.float().cpu().numpy().tobytes())
            token = logits.argmax(-1)
        return digest.hexdigest()

    def first_token_from_a_hit(self) -> int:
        self.load()
        return int(
            self._model(self._ids[:, -1:], past_key_values=self.paged_cache()).logits.argmax()
        )

    def first_token_from_a_prefill(self) -> int:
        return int(self._model(self._ids, logits_to_keep=1).logits.argmax())


class Loaded(NamedTuple):
    zeroed_logits: str
    logits: str
    first_token: Comparison


def run(machine: Machine, report: PartReport) -> None:
    tier = ram(machine.size(GIB, 16 << 20))
    with (
        serving(machine.folder, tier) as socket,
        kvrack.connect(socket) as store,
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process,
    ):
        # The other process imports its packages while this one computes.
        other_process.submit(_import_this)
        llama = Llama(machine, store)
        cache = llama.prefill()
        llama.save(cache)
        own = llama.decode(cache)
        loaded = other_process.submit(_load, machine.is_rehearsal, machine.folder, socket).result()
    tokens = len(llama.tokens) - 1
    detail = f"a random Llama, {tokens} tokens of KV, {DECODED_TOKENS} steps"
    report.check(
        "Logits after a load in a new process are bit-identical", loaded.logits == own, detail
    )
    report.check("Control: logits from zeroed KV differ", loaded.zeroed_logits != own, detail)
    hit, prefill, ratio, _ = loaded.first_token
    report.figure(
        "First token from RAM, in transformers",
        f"{hit * 1e3:.1f} ms, against {prefill * 1e3:.1f} ms by a prefill ({ratio:.2f} times)",
        seconds=hit,
        prefill_seconds=prefill,
        ratio=ratio,
    )


def _import_this() -> None:
    assert transformers.LlamaForCausalLM


def _load(is_rehearsal: bool, folder: Path, socket: str) -> Loaded:
    with kvrack.connect(socket) as store:
        llama = Llama(machine_for(is_rehearsal, folder), store)
        zeroed = llama.decode(llama.paged_cache())
        llama.load()
        logits = llama.decode(llama.paged_cache())
        [first_token] = paired(
            1 if is_rehearsal else 5,
            lambda: [timed(llama.first_token_from_a_hit)[0]],
            lambda: [timed(llama.first_token_from_a_prefill)[0]],
        )
    return Loaded(zeroed, logits, first_token)
