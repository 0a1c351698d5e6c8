"""The calls of `HiCacheStorage`."""

import itertools
import logging
from typing import Any

from sglang.srt.mem_cache.hicache_storage import (
    HiCacheStorage,
    PoolHitPolicy,
    PoolName,
    PoolTransferResult,
)

import kvrack
from kvrack._engines import check_settings, refusal
from kvrack._server import Server
from kvrack.sglang import _plugin
from kvrack.sglang._engine import ENGINE
from kvrack.sglang._identity import engine_fields, file_fields, split_model_name
from kvrack.sglang._pool import Pool

_WHERE = "the extra config of KvrackStorage"
_SGLANG_KEYS = {
    *("backend_name", "module_path", "class_name", "interface_v1", "allocator"),
    *("prefetch_threshold", "prefetch_timeout_base", "prefetch_timeout_per_ki_token"),
    *("file_storage_path", "hicache_storage_pass_prefix_keys"),
}


class KvrackStorage(HiCacheStorage):
    """Keeps the pages of one rank in the host's kvrack server."""

    # With MLA, SGLang would otherwise store from the first tensor rank alone. That leaves out the
    # other hosts, and the other ranks' heads of a draft. Each `Pool` knows whether it must write.
    requires_rank_local_backup = True

    def __init__(self, storage_config: Any, _options: object = None) -> None:
        extra = storage_config.extra_config or {}
        settings = {key: value for key, value in extra.items() if key not in _SGLANG_KEYS}
        check_settings(settings, {"socket": str, "config": str, "revision": str}, _WHERE)
        if storage_config.tp_lcm_size:
            raise _mistake("engines of different tensor sizes share no page; leave out tp_lcm_size")
        if storage_config.unified_suffixes or storage_config.unified_pool_plans:
            raise refusal("it has the unified key scheme; leave out --hicache-storage-key-scheme")
        _plugin.check()
        ENGINE.attach()
        self._config = storage_config
        self._fields = engine_fields(settings.get("revision", ""))
        if not ENGINE.has_model:
            self._fields |= file_fields()
        self._pools: dict[str, Pool] = {}
        self._model: str | None = None
        self._server = Server(settings.get("socket"), settings.get("config"))
        self._server.watch(logging.getLogger("kvrack"))

    def register_mem_pool_host(self, mem_pool_host: Any) -> None:
        super().register_mem_pool_host(mem_pool_host)
        self.register_mem_host_pool_v2(mem_pool_host, PoolName.KV)
        if not self._config.extra_config.get("interface_v1"):
            # SGLang would find this out at every store, and only log it.
            try:
                mem_pool_host.get_data_page(0)
            except (NotImplementedError, ValueError) as error:
                raise _mistake('the KV pool has no flat pages; set "interface_v1" to 1') from error

    def register_mem_host_pool_v2(self, host_pool: Any, host_pool_name: str) -> None:
        super().register_mem_host_pool_v2(host_pool, host_pool_name)
        # The KV pool comes first.
        if self._model is None:
            self._model, self._fields["format"] = split_model_name(
                self._config.model_name, host_pool
            )
        name, store = str(host_pool_name), self._server.store
        self._pools[name] = Pool(store, self._config, self._model, self._fields, name, host_pool)

    def clear(self) -> None:
        if self._model is not None:
            self._server.store.clear(model=self._model)

    def close(self) -> None:
        self._server.close()

    # The KV pool, in place.

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    def batch_exists(self, keys: list[str], extra_info: object = None) -> int:
        return self._pool().named.leading(keys)

    def batch_get_v1(
        self, keys: list[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._pool().get(keys, host_indices)

    def batch_set_v1(
        self, keys: list[str], host_indices: Any, extra_info: object = None
    ) -> list[bool]:
        return self._pool().set(keys, host_indices)

    # The further pools of a hybrid model, in place.

    def batch_exists_v2(
        self, keys: list[str], pool_transfers: list[Any] | None = None, extra_info: object = None
    ) -> Any:
        """Gives every length of prefix that all the pools can serve."""
        keys = keys[: self.batch_exists(keys)]
        longest, lengths = {PoolName.KV: len(keys)}, set(range(1, len(keys) + 1))
        for transfer in pool_transfers or ():
            servable = self._servable(keys, transfer)
            longest[transfer.name] = max(servable, default=0)
            lengths.intersection_update(servable)
        return PoolTransferResult(max(lengths, default=0), longest, sorted(lengths))

    def batch_get_v2(
        self, transfers: list[Any], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return {
            it.name: self._pool(it.name).get(it.keys or [], it.host_indices) for it in transfers
        }

    def batch_set_v2(
        self, transfers: list[Any], extra_info: object = None
    ) -> dict[str, list[bool]]:
        return {
            it.name: self._pool(it.name).set(it.keys or [], it.host_indices) for it in transfers
        }

    # The KV pool, through flat copies of its pages.

    def get(self, key: str, target_location: Any = None, target_sizes: object = None) -> Any:
        return self.batch_get([key], None if target_location is None else [target_location])[0]

    def batch_get(
        self, keys: list[str], target_locations: Any = None, target_sizes: object = None
    ) -> list[Any]:
        pool = self._pool()
        if target_locations is None:
            target_locations = [pool.host.get_dummy_flat_data_page() for _ in keys]
        loaded = pool.get(keys, list(target_locations))
        return [target_locations[at] if is_loaded else None for at, is_loaded in enumerate(loaded)]

    def set(
        self, key: str, value: Any = None, target_location: Any = None, target_sizes: object = None
    ) -> bool:
        return self.batch_set([key], [value])

    def batch_set(
        self,
        keys: list[str],
        values: Any = None,
        target_locations: Any = None,
        target_sizes: object = None,
    ) -> bool:
        return all(self._pool().set(keys, [value.contiguous() for value in values]))

    def _pool(self, name: str = PoolName.KV) -> Pool:
        if (pool := self._pools.get(str(name))) is None:
            raise kvrack.InputError(f"no host pool is registered as {name}")
        return pool

    def _servable(self, keys: list[str], transfer: Any) -> list[int]:
        """The lengths of prefix that one pool can serve, by the policy that SGLang gives it."""
        named = self._pool(transfer.name).named
        if transfer.hit_policy == PoolHitPolicy.ALL_PAGES:
            return list(range(1, named.leading(keys) + 1))
        if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS:
            # A block of several pages is stored under the key of its last page.
            block = max(transfer.block_pages, 1)
            return list(range(block, named.leading(keys[block - 1 :: block]) * block + 1, block))
        if transfer.hit_policy != PoolHitPolicy.TRAILING_PAGES:
            # SGLang logs this, and takes it as a miss.
            raise refusal(f"its {transfer.name} pool has the hit policy {transfer.hit_policy}")
        window = len(transfer.keys or ()) or 1
        streaks = itertools.accumulate(
            named.find(keys).present, lambda streak, has: streak + 1 if has else 0, initial=0
        )
        return [end for end, streak in enumerate(streaks) if end and streak >= min(window, end)]


def _mistake(problem: str) -> kvrack.ConfigError:
    return kvrack.ConfigError(f"{_WHERE}: {problem}")
