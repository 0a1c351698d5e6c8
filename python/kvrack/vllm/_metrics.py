"""Reports the tokens that each tier has supplied, in vLLM's log and on its `/metrics`."""

from collections import Counter
from dataclasses import dataclass
from typing import Any, Self

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

Supply = tuple[str, bool, bool, int]
"""A tier's name, whether it is RAM, whether it is shared, and the tokens that it supplies."""


@dataclass
class LoadedTokens(KVConnectorStats):
    """`data` has the tokens of each tier, by its name."""

    data: dict[str, int]

    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: Self) -> Self:
        self.data = dict(Counter(self.data) + Counter(other.data))
        return self

    def reduce(self) -> dict[str, int]:
        return {f"kvrack tokens from {tier}": tokens for tier, tokens in self.data.items()}

    def is_empty(self) -> bool:
        return not self.data


class PrometheusCounter(KVConnectorPromMetrics):
    def __init__(self, config: Any, types: Any, labels: list[str], values: Any) -> None:
        super().__init__(config, types, labels, values)
        self._tokens = self._counter_cls(
            name="vllm:kvrack_loaded_tokens",
            documentation="Tokens whose KV kvrack has loaded, by the tier that held it.",
            labelnames=[*labels, "tier"],
        )

    def observe(self, transfer_stats_data: dict[str, int], engine_idx: int = 0) -> None:
        for tier, tokens in transfer_stats_data.items():
            self._tokens.labels(*self.per_engine_labelvalues[engine_idx], tier).inc(tokens)


def hit_sources(supplies: list[Supply], total: int) -> dict[Any, int]:
    """The same tokens, under vLLM's own names for tiers. Only a vLLM that has those asks."""
    from vllm.v1.metrics.cache_hit_source import CacheHitSource

    tokens: Counter[Any] = Counter()
    for _, is_ram, is_shared, count in supplies:
        local = CacheHitSource.HOST if is_ram else CacheHitSource.DISK
        tokens[CacheHitSource.EXTERNAL_UNSPECIFIED if is_shared else local] += count
    # The scheduler knows the tiers of its own host only, and that may have no rank.
    tokens[CacheHitSource.EXTERNAL_UNSPECIFIED] += total - tokens.total()
    return dict(+tokens)
