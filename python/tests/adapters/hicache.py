"""SGLang's real config, factory and host pools, for a tiny model on the CPU."""

import json
import re
import threading
from pathlib import Path
from unittest import mock

import torch
from sglang.srt import runtime_context
from sglang.srt.managers.cache_controller import HiCacheController
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator import TokenToKVPoolAllocator
from sglang.srt.mem_cache.device_pool_info import MambaStateBufferInfo
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.pool_host import dsa, mamba, mha, mla
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.server_args import ServerArgs
from transformers import LlamaConfig

MANUAL = Path(__file__).parents[3] / "docs/integrations.md"
FLAG = json.loads(re.search(r"extra-config '(.*?)'", MANUAL.read_text(), re.DOTALL)[1])
PAGE = 64
LAYERS = 3
DEVICE = {"size": 8 * PAGE, "page_size": PAGE, "device": "cpu", "enable_memory_saver": False}
HOST = {"device_capacity_tokens": 8 * PAGE, "start_layer": 0, "end_layer": LAYERS}


def publish(folder, weights=b"weights", **options):
    """Sets the process's config, as SGLang's scheduler does."""
    LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    if weights:
        (folder / "pytorch_model.bin").write_bytes(weights)
    arguments = ServerArgs(model_path=str(folder), device="cpu", host="127.0.0.1", **options)
    ranks = runtime_context.SpawnRanks(world_rank=0)
    runtime_context.publish(arguments, role="scheduler", ranks=ranks)


@mock.patch("sglang.srt.managers.cache_controller.ensure_native_hash", lambda: None)
def controller(settings, pool):
    """The part of SGLang that makes a backend and calls it, from its own threads.

    The tests give it their own keys, so it need not compile the extension that hashes tokens.
    """
    device = _mha_device()
    allocator = TokenToKVPoolAllocator(device.size, device.dtype, "cpu", device, need_sort=False)
    return HiCacheController(
        allocator,
        pool,
        PAGE,
        tp_group=None,
        load_cache_event=threading.Event(),
        io_backend="direct",
        storage_backend="dynamic",
        model_name="m",
        storage_backend_extra_config=FLAG | settings,
    )


def backend(settings, pool, **config):
    alone = {"tp_rank": 0, "pp_rank": 0, "attn_cp_rank": 0}
    alone |= {"tp_size": 1, "pp_size": 1, "attn_cp_size": 1}
    config = HiCacheStorageConfig(
        **{"model_name": "m", "is_mla_model": False, **alone, **config},
        enable_storage_metrics=False,
        is_page_first_layout=pool.layout == "page_first",
        extra_config=FLAG | settings,
    )
    return StorageBackendFactory.create_backend("dynamic", config, pool)


def _mha_device(dtype=torch.bfloat16, heads=2, width=16, v_width=None):
    return memory_pool.MHATokenToKVPool(
        **DEVICE, dtype=dtype, head_num=heads, head_dim=width, v_head_dim=v_width, layer_num=LAYERS
    )


def mha_pool(layout="page_first", **shape):
    info = _mha_device(**shape).get_device_pool_infos()[0].buffer_info
    return mha.get_mha_host_pool_cls(info)(info, 2, 0, PAGE, layout, pin_memory=False, **HOST)


def mla_pool(layout="page_first", device=None):
    device = device or memory_pool.MLATokenToKVPool(
        **DEVICE, dtype=torch.bfloat16, kv_lora_rank=32, qk_rope_head_dim=8, layer_num=LAYERS
    )
    info = device.get_device_pool_infos()[0].buffer_info
    return mla.MLATokenToKVPoolHost(
        info, 2, 0, PAGE, layout, pin_memory=False, target_layer_num=LAYERS, **HOST
    )


def indexer_pool(layout="page_first"):
    device = memory_pool.DSATokenToKVPool(
        **DEVICE,
        dtype=torch.bfloat16,
        kv_lora_rank=128,
        qk_rope_head_dim=8,
        kv_cache_dim=136,
        index_head_dim=128,
        layer_num=LAYERS,
    )
    return dsa.DSAIndexerPoolHost(
        device.get_device_pool_infos()[-1].buffer_info,
        layer_mapping={layer: layer for layer in range(LAYERS)},
        target_device_layer_num=LAYERS,
        num_host_pages=mla_pool(layout, device).page_num,
        transfer_page_size=PAGE,
        layout=layout,
        buffer_device="cpu",
        dtype=device.store_dtype,
        pin_memory=False,
    )


def mamba_pool():
    info = MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, 2, 4, 4),
        conv=(torch.zeros(LAYERS, 8, 6, 3, dtype=torch.bfloat16),),
    )
    return mamba.MambaPoolHost(info, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")


def transfer(name, keys, indices=None, policy="all_pages"):
    return PoolTransfer(name, indices, keys=keys, hit_policy=PoolHitPolicy(policy))


def indices(pool, *pages):
    return torch.cat([torch.arange(pool.page_size) + page * pool.page_size for page in pages])


def scramble(pool):
    """Fills the pool with random bytes, and gives it back."""
    for buffer in _buffers(pool):
        buffer.view(torch.uint8).random_(256)
    return pool


def pages(pool):
    """The bytes of each page, found without the addresses that the backend uses."""

    def parts(page):
        if isinstance(pool, mha.AsymmetricMHATokenToKVPoolHost):
            return [buffer[indices(pool, page)] for buffer in _buffers(pool)]
        return [pool.get_data_page(page * pool.page_size)]

    return [
        b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in parts(page))
        for page in range(pool.size // pool.page_size)
    ]


def _buffers(pool):
    if isinstance(pool, mamba.MambaPoolHost):
        return [pool.temporal_buffer, *pool.conv_buffer]
    if isinstance(pool, dsa.DSAIndexerPoolHost):
        return [pool.index_k_with_scale_buffer]
    if isinstance(pool, mha.AsymmetricMHATokenToKVPoolHost):
        return [pool.k_buffer, pool.v_buffer]
    return [pool.kv_buffer]
