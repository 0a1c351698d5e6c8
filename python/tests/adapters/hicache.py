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
from sglang.srt.mem_cache.device_pool_info import (
    IndexKeyBufferInfo,
    IndexKeyLayout,
    MambaStateBufferInfo,
)
from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig, PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.pool_host import dsa, mamba, mha, mha_mxfp8, mla, qsa
from sglang.srt.mem_cache.storage import StorageBackendFactory
from sglang.srt.server_args import ServerArgs
from transformers import LlamaConfig

MANUAL = Path(__file__).parents[3] / "docs/integrations.md"
FLAG = json.loads(re.search(r"extra-config '(.*?)'", MANUAL.read_text(), re.DOTALL)[1])
PAGE = 64
LAYERS = 3
DEVICE = {"size": 8 * PAGE, "page_size": PAGE, "device": "cpu", "enable_memory_saver": False}
HOST = {"device_capacity_tokens": 8 * PAGE, "start_layer": 0, "end_layer": LAYERS}


def publish(folder, weights=b"weights", rank=0, **options):
    """Sets the process's config, as SGLang's scheduler does."""
    LlamaConfig(architectures=["LlamaForCausalLM"], dtype="bfloat16").save_pretrained(folder)
    if weights:
        (folder / "pytorch_model.bin").write_bytes(weights)
    arguments = ServerArgs(model_path=str(folder), device="cpu", host="127.0.0.1", **options)
    ranks = runtime_context.SpawnRanks(world_rank=rank)
    runtime_context.get_parallel().clear_stamp()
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


def qsa_pool(layout="page_first"):
    keys = tuple(torch.zeros(2 * PAGE, 1, 32, dtype=torch.bfloat16) for _ in range(LAYERS))
    info = IndexKeyBufferInfo(
        page_size=PAGE, buffers=keys, compress_ratio=4, key_layout=IndexKeyLayout.KEY_ROWS
    )
    return qsa.QSAIndexerPoolHost(info, num_host_pages=17, layout=layout, pin_memory=False)


def mxfp8_pool():
    """The pool insists on GPU kernels for its copies to the device, which no test makes."""

    def claim_kernels(pool, *_):
        pool.can_use_write_back_jit, pool.staging_page_capacity = True, 1

    device = memory_pool.MHATokenToKVPoolMXFP8(
        **DEVICE | {"page_size": 128},
        dtype=torch.float8_e4m3fn,
        head_num=2,
        head_dim=64,
        layer_num=LAYERS,
    )
    info, kind = device.get_device_pool_infos()[0].buffer_info, mha_mxfp8.MHATokenToKVPoolMXFP8Host
    with (
        mock.patch.object(kind, "_init_write_back_staging_buffers", claim_kernels),
        mock.patch.object(mha_mxfp8, "can_use_write_back_jit_kernel"),
    ):
        return kind(info, 4, 0, 128, "page_first", pin_memory=False, **HOST)


def mamba_pool(has_side_state=False):
    info = MambaStateBufferInfo(
        temporal=torch.zeros(LAYERS, 8, 2, 4, 4),
        conv=(torch.zeros(LAYERS, 8, 6, 3, dtype=torch.bfloat16),),
        extra_checkpoint_buffers=(torch.zeros(8, 5, dtype=torch.int64),) * has_side_state,
    )
    return mamba.MambaPoolHost(info, 2, 0, device_capacity=8, pin_memory=False, layout="page_first")


def transfer(name, keys, indices=None, policy="all_pages", **more):
    return PoolTransfer(name, indices, keys=keys, hit_policy=PoolHitPolicy(policy), **more)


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
        if isinstance(pool, mha_mxfp8.MHATokenToKVPoolMXFP8Host):
            rows = pool.kv_buffer.view(torch.uint8)[:, indices(pool, page)]
            return [rows, pool.k_scale_host[page], pool.v_scale_host[page]]
        return [pool.get_data_page(page * pool.page_size)]

    return [
        b"".join(part.contiguous().view(torch.uint8).numpy().tobytes() for part in parts(page))
        for page in range(pool.size // pool.page_size)
    ]


def _buffers(pool):
    return pool.get_hybrid_pool_buffer() if pool.size_per_token else []
