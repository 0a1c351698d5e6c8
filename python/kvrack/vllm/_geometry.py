"""From vLLM's layer groups and ranks to kvrack's.

vLLM puts layers in one group if they share a block table. kvrack's groups also have one shape of
page, so one of vLLM's may become several, as with MLA beside a sparse index.
"""

import itertools
import math
from typing import Any, NamedTuple

from kvrack import _native
from kvrack.vllm import _compat
from kvrack.vllm._messages import Pages


class Group(NamedTuple):
    """One of kvrack's groups, as the native module reads it."""

    table: int
    """The number of vLLM's group."""
    kind: str
    block_tokens: int
    window_tokens: int
    is_context_sharded: bool
    replicas: int
    absent_ranks: list[int]


def split(caches: dict[str, Any]) -> list[list[list[str]]]:
    """Divides the layers of one of vLLM's groups into sets that one layout can describe.

    For each tensor of a set it gives the layers that use it, since a layer may share another's KV.
    """
    shapes: dict[Any, dict[int, list[str]]] = {}
    for name, cache in caches.items():
        tensors = shapes.setdefault((cache.shape, cache.stride(), cache.dtype), {})
        tensors.setdefault(cache.data_ptr(), []).append(name)
    sets = []
    for (shape, strides, dtype), tensors in shapes.items():
        last = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        for addresses in _runs(list(tensors), (last + 1) * dtype.itemsize):
            sets.append([tensors[address] for address in addresses])
    return sets


def _runs(addresses: list[int], extent: int) -> list[list[int]]:
    """Tensors that lie within one another have one layout only if they are evenly spaced."""
    if all(high - low >= extent for low, high in itertools.pairwise(sorted(addresses))):
        return [addresses]
    runs: list[list[int]] = [[]]
    for address in sorted(addresses):
        if len(run := runs[-1]) > 1 and address - run[-1] != run[1] - run[0]:
            runs.append([])
        runs[-1].append(address)
    return runs


def groups(tables: list[_compat.Group], ranks: list[list[Pages]]) -> list[Group]:
    """The groups of an engine, from the sets of pages that each rank has found."""
    result = []
    for number, table in enumerate(tables):
        own = [[pages for pages in rank if pages.table == number] for rank in ranks]
        # A table of which nothing is stored still decides where a hit can end.
        for position in range(max(1, *map(len, own))):
            held = [rank[position].replicas for rank in own if position < len(rank)]
            absent = [rank for rank, sets in enumerate(own) if position >= len(sets)]
            result.append(_group(number, table, math.gcd(*held) or 1, absent))
    return result


def unsplit(tables: list[_compat.Group]) -> list[Group]:
    """They give the same size of chunk, and are known before any rank has its pages."""
    return [_group(number, table, 1, []) for number, table in enumerate(tables)]


def _group(number: int, table: _compat.Group, replicas: int, absent: list[int]) -> Group:
    kind = table.kind if table.is_cacheable else "full"
    sizes = table.block_tokens, table.window_tokens
    return Group(number, kind, *sizes, table.is_context_sharded, replicas, absent)


def native(vllm_config: Any, groups: list[Group], chunk_tokens: int | None) -> _native.Geometry:
    parallel = vllm_config.parallel_config
    return _native.Geometry(
        groups,
        (parallel.tensor_parallel_size, parallel.pipeline_parallel_size),
        (parallel.decode_context_parallel_size, parallel.cp_kv_cache_interleave_size),
        chunk_tokens,
        _compat.lookahead_tokens(vllm_config),
    )
