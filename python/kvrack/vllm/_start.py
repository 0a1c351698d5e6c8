"""What the scheduler works out and says at start, once it has heard from every rank."""

from typing import Any

from kvrack._server import Server, gibibytes
from kvrack.vllm._log import log
from kvrack.vllm._messages import Greeting, Location


def hosts(server: Server, ranks: list[Greeting]) -> list[int]:
    """A number for each rank's server. The scheduler's is 0."""
    locations = [Location.here(server.socket), *(rank.location for rank in ranks)]
    distinct = list(dict.fromkeys(locations))
    return [distinct.index(rank.location) for rank in ranks]


def warn_of_small_tiers(vllm_config: Any, server: Server, ranks: list[Greeting]) -> None:
    """vLLM's own cache has the prompts that such tiers have. `ranks` are those of this server."""
    replicas = min((pages.replicas for rank in ranks for pages in rank.pages), default=1)
    replicas = min(replicas, len(ranks))
    copies = max(1, replicas // vllm_config.parallel_config.decode_context_parallel_size)
    kv_bytes = sum(rank.kv_bytes for rank in ranks) // copies
    # A shared tier has no capacity.
    largest = max(tier["capacity_bytes"] or kv_bytes for tier in server.store.status()["tiers"])
    if largest < kv_bytes:
        log.warning(
            "kvrack's largest tier holds %s, which is smaller than this engine's own KV cache of "
            "%s, so it will add few hits until the engine restarts; give kvrack larger tiers",
            *(gibibytes(largest), gibibytes(kv_bytes)),
        )
