"""What the scheduler checks and says at start, once it has heard from every rank."""

from typing import Any

from kvrack._server import Server, gibibytes
from kvrack.vllm._log import log
from kvrack.vllm._messages import Greeting, Location
from kvrack.vllm._settings import several_hosts, several_servers


def check_one_server(server: Server, ranks: list[Greeting]) -> None:
    everyone = [Location.here(server.socket), *(rank.location for rank in ranks)]
    hosts = {process.boot_id: process.host_name for process in everyone}
    if len(hosts) > 1:
        raise several_hosts(" and ".join(hosts.values()))
    if len({process.server for process in everyone}) > 1:
        raise several_servers()


def warn_of_small_tiers(vllm_config: Any, server: Server, ranks: list[Greeting]) -> None:
    """vLLM's own cache has the prompts that such tiers have."""
    replicas = min(min(rank.replicas) for rank in ranks)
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
