"""What a simulated model keeps in its pages, and which of it attention reads.

A layer holds one state for each token, or for each few if it compresses them. A state's bytes
follow from its layer, its head, and all tokens up to its last. So any rank of any engine can tell
what a slot must hold, without having written it.
"""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from vllm.distributed import get_dcp_group, get_tp_group
from vllm.v1.core.single_type_kv_cache_manager import CircularBufferManager
from vllm.v1.kv_cache_interface import MLAAttentionSpec


def chain(hashes, tokens):
    """Appends to `hashes` one for each token, which covers all tokens before it too."""
    for token in tokens:
        hashes.append(zlib.crc32(token.to_bytes(4), hashes[-1] if hashes else 0))
    return hashes


class Span(NamedTuple):
    """What one step computes of one request."""

    tables: list[list[int]]
    hashes: np.ndarray
    start: int
    end: int
    replayed: range
    """The end of the hit, which DeepSeek V4.1 computes again to fill its windows."""


def layers(kv_caches, kv_cache_config, vllm_config):
    for number, group in enumerate(kv_cache_config.kv_cache_groups):
        kind = Ring if group.manager_cls is CircularBufferManager else Layer
        for name in group.layer_names:
            yield kind(name, kv_caches[name], number, group, vllm_config)


class Layer:
    """One layer's pages on this rank."""

    def __init__(self, name, tensor, number, group, vllm_config):
        spec, parallel = group.kv_cache_specs[name], vllm_config.parallel_config
        self.name, self.group, self.is_cacheable = name, number, group.prefix_cacheable
        self.is_draft = vllm_config.compilation_config.static_forward_context[name].is_draft_layer
        # Blocks, heads, states, bytes.
        self.pages = tensor.view(torch.uint8).numpy()
        assert self.pages.shape[1:3] == (spec.num_heads, spec.num_states)
        self._state_tokens = spec.tokens_per_state
        self._window = getattr(group.manager_config.params, "sliding_window", None)
        self._shard, self._shards = 0, 1
        if group.dcp_sharded:
            self._shard, self._shards = get_dcp_group().rank_in_group, get_dcp_group().world_size
        self._interleave = parallel.cp_kv_cache_interleave_size

        # A latent or an index key is the same on all tensor ranks. KV heads are dealt out.
        heads, first = vllm_config.model_config.get_total_num_kv_heads(), 0
        if not isinstance(spec, MLAAttentionSpec):
            first = get_tp_group().rank_in_group * heads // parallel.tensor_parallel_size
        seeds = [[zlib.crc32(name.encode()), first + head] for head in range(spec.num_heads)]
        words = spec.state_content_size_bytes // 4
        draws = [np.random.default_rng(seed).integers(1 << 32, size=words) for seed in seeds]
        self._factors = np.array(draws, np.uint32) | 1

    def attend(self, batch):
        """Yields the first position of each state that is read and has a wrong byte.

        All write before any reads, since a request may hit what another computes in the same step.
        """
        for span in batch:
            self._write(span, max(span.start, span.replayed.stop if self.is_cacheable else 0))
        for span in batch:
            first = max(span.start - self._window + 1, span.replayed.start) if self._window else 0
            yield from self._check(span, first, span.end)

    def spoil(self, tables, end):
        """Flips one bit of this rank's last state before `end`."""
        _, blocks, slots = self._locate(tables[self.group], 0, end)
        self.pages[blocks[-1], -1, slots[-1], -1] ^= 1

    def _write(self, span, start):
        states, blocks, slots = self._locate(span.tables[self.group], start, span.end)
        assert blocks.all(), f"{self.name} would write to the null block"
        self.pages[blocks, :, slots] = self._content(span.hashes, states)

    def _check(self, span, start, end):
        states, blocks, slots = self._locate(span.tables[self.group], start, end)
        is_wrong = self.pages[blocks, :, slots] != self._content(span.hashes, states)
        return (states[is_wrong.any(axis=(1, 2))] * self._state_tokens).tolist()

    def _locate(self, table, start, end):
        """The states of this rank, each with its block and its slot in that."""
        states = np.arange(start // self._state_tokens, end // self._state_tokens)
        # With context parallelism the ranks take turns, each with a run of tokens.
        runs, offsets = np.divmod(states, self._interleave)
        is_here = runs % self._shards == self._shard
        local = (runs // self._shards * self._interleave + offsets)[is_here]
        indices, slots = np.divmod(local, self.pages.shape[2])
        return states[is_here], np.array(table)[indices], slots

    def _content(self, hashes, states):
        # A draft's input at each position is the token that follows.
        last = (states + 1) * self._state_tokens - 1 + self.is_draft
        return (hashes[last, None, None] * self._factors).view(np.uint8)


class Ring(Layer):
    """One block for each request, where DeepSeek V4.1 keeps a token until it has a pair."""

    def attend(self, batch):
        for span in batch:
            yield from self._check(span, span.start - span.start % 2, span.start)
            self._write(span, max(span.start, span.end - self.pages.shape[2]))

    def _locate(self, table, start, end):
        states = np.arange(start, end)
        return states, np.repeat(table, len(states)), states % self.pages.shape[2]
