"""One rank's HiCache, which SGLang's own code assembles from a model's device pools on the CPU.

No model runs. `Stack` takes the place of the radix tree, and drives the controller's threads.
"""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

import hicache
import torch
from rig import PATIENCE
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.base_prefix_cache import CacheRequestHandle
from sglang.srt.mem_cache.cache_init_params import CacheInitParams
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.mem_cache.ernie55_memory_pool import Ernie5_5TokenToKVPool
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.hybrid_cache import hybrid_pool_assembler as assembler
from sglang.srt.mem_cache.minimax_m3_nvfp4_pool import MiniMaxM3Nvfp4KVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.mem_cache.unified_cache.components import ComponentType

PAGES = 8
WINDOW_PAGES = 2
KEYS = [f"{number:064x}" for number in range(6)]
_MEMORY = "sglang.srt.mem_cache"


def _device(page_size, **more):
    return {"page_size": page_size, "device": "cpu", "enable_memory_saver": False} | more


def _sized(page_size, dtype=torch.bfloat16):
    return _device(page_size, size=PAGES * page_size, dtype=dtype)


def deepseek_v4(ratios=(0, 4, 128, 4), pool=DeepSeekV4TokenToKVPool, **more):
    tokens = PAGES * 256
    return pool(
        **_device(256, swa_page_size=256, dtype=torch.float8_e4m3fn, **more),
        max_num_reqs=1,
        full_size=tokens,
        swa_size=tokens,
        c4_size=tokens // 4,
        c128_size=tokens // 128,
        c4_state_pool_size=PAGES * 8,
        c128_state_pool_size=128,
        c4_state_dtype=torch.float32,
        c128_state_dtype=torch.float32,
        qk_nope_head_dim=448,
        qk_rope_head_dim=64,
        indexer_head_dim=128,
        layer_num=len(ratios),
        compression_ratios=list(ratios),
    )


def deepseek_v4_1():
    return deepseek_v4((0, 2, 2, 1), kv_source_layers=(1, 3))


def ernie_5_5():
    latent = {"mla_kv_lora_rank": 512, "mla_qk_rope_head_dim": 64, "index_head_dim": 128}
    return deepseek_v4((128, 0, 128), Ernie5_5TokenToKVPool, mla_layer_ids=[1], **latent)


def deepseek_v3_2(layers=3):
    latent = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "kv_cache_dim": 576}
    return memory_pool.DSATokenToKVPool(
        **_sized(64), **latent, index_head_dim=128, layer_num=layers
    )


def minimax_m3(pool=memory_pool.MiniMaxSparseKVPool, dense=(0,)):
    sparse = [layer for layer in range(3) if layer not in dense]
    return pool(
        **_sized(128),
        head_num=2,
        head_dim=128,
        idx_head_dim=128,
        dense_layer_ids=list(dense),
        sparse_layer_ids=sparse,
        disable_value_sparse_layer_ids=sparse,
        start_layer=0,
        end_layer=3,
    )


def minimax_m3_nvfp4():
    return minimax_m3(MiniMaxM3Nvfp4KVPool, dense=())


def gpt_oss():
    return SWAKVPool(
        **_sized(64),
        size_swa=PAGES * 64,
        head_num=2,
        head_dim=64,
        swa_attention_layer_ids=[0, 2],
        full_attention_layer_ids=[1, 3],
    )


def llama_draft():
    return memory_pool.MHATokenToKVPool(**_sized(64), head_num=4, head_dim=32, layer_num=1)


@contextlib.contextmanager
def without_a_gpu():
    """Nothing is pinned, and a prompt's keys are `KEYS`, which needs no compiled extension."""

    def keys(tokens, _last, page_size):
        return KEYS[: len(tokens) // page_size]

    def zeros(*shape, pin_memory=False, zeros=torch.zeros, **options):
        return zeros(*shape, **options)

    with (
        mock.patch(f"{_MEMORY}.pool_host.common._cuda_host_register"),
        mock.patch(f"{_MEMORY}.hybrid_cache.hybrid_cache_controller.get_storage_hash_str", keys),
        mock.patch("sglang.srt.managers.cache_controller.ensure_native_hash"),
        mock.patch("torch.zeros", zeros),
    ):
        yield


class Stack:
    def __init__(self, device, settings, draft=None):
        allocator = mock.Mock(get_kvcache=lambda: device, size_full=PAGES * device.page_size)
        components = {ComponentType.FULL}
        if getattr(device, "swa_kv_pool", None):
            components.add(ComponentType.SWA)
        built = assembler._select_strategy(device, components).build(
            cache=SimpleNamespace(components=components),
            kvcache=device,
            params=CacheInitParams(False, None, allocator, device.page_size),
            server_args=None,
            load_cache_event=threading.Event(),
            storage_backend="dynamic",
            storage_backend_extra_config=hicache.FLAG | settings,
            model_name="m",
        )
        self.cache_controller, self._sidecars = built.cache_controller, built.sidecars
        if draft:
            sidecars, entries = assembler.build_hicache_draft_sidecars(
                draft_device_pools=(draft,), tree_cache=self
            )
            self._sidecars += sidecars
            for entry in entries:
                self.cache_controller.register_host_pool_entry(entry)
        entries = built.host_pool_group.entries
        self.pools = {entry.name: hicache.scramble(entry.host_pool) for entry in entries}

    def close(self):
        self.cache_controller.detach_storage_backend()

    def pages(self):
        return {name: hicache.pages(pool) for name, pool in self.pools.items()}

    def is_window(self, name):
        sources = {sidecar.pool_name: sidecar.indices_from_pool for sidecar in self._sidecars}
        return sources.get(name, name) == "swa"

    def store(self, pages, window, without=None):
        """Stores a prompt from these pages of the host pools, and its last pages from `window`."""
        keys, controller = KEYS[: len(pages)], self.cache_controller
        transfers = self._transfers(keys[-len(window) :], window)
        transfers = [transfer for transfer in transfers if transfer.name != without]
        indices = hicache.indices(self.pools["kv"], *pages)
        controller.write_storage(indices, [0] * len(indices), keys, extra_pools=transfers)
        assert controller.ack_backup_queue.get(timeout=PATIENCE).completed_tokens == len(indices)

    def fetch(self, pages, window):
        """Looks up a prompt of so many pages, loads the hit into them, and gives its length."""
        controller, page_size = self.cache_controller, self.cache_controller.page_size
        transfers = self._transfers(["placeholder"] * WINDOW_PAGES, window)
        tokens = [0] * len(pages) * page_size
        controller.prefetch(CacheRequestHandle("r", 0), tokens, extra_pools=transfers)
        fetch = controller.prefetch_hit_queue.get(timeout=PATIENCE)
        hit = fetch.storage_hit_count // page_size
        if hit:
            fetch.host_indices = hicache.indices(self.pools["kv"], *pages[:hit])
            controller.prefetch_buffer.put(fetch)
            loaded = 0
            while not (ack := controller.ack_prefetch_queue.get(timeout=PATIENCE)).completed_req:
                loaded = ack.completed_tokens or loaded
            assert loaded == hit * page_size
        return hit

    def _transfers(self, window_keys, window):
        transfers = [
            PoolTransfer(
                sidecar.pool_name,
                keys=window_keys if self.is_window(sidecar.pool_name) else None,
                hit_policy=sidecar.hit_policy,
                indices_from_pool=sidecar.indices_from_pool,
            )
            for sidecar in self._sidecars
        ]
        if pool := self.pools.get("swa"):
            indices, trailing = hicache.indices(pool, *window), PoolHitPolicy.TRAILING_PAGES
            transfers.insert(0, PoolTransfer("swa", indices, keys=window_keys, hit_policy=trailing))
        return transfers
