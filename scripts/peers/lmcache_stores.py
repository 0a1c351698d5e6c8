"""LMCache's two stores in this process: the engine that vLLM embeds, and its server's core."""

from typing import Any

import torch
from lmcache.utils import CacheEngineKey
from lmcache.v1.cache_engine import LMCacheEngine
from lmcache.v1.config import LMCacheEngineConfig
from lmcache.v1.distributed import config as core_config
from lmcache.v1.distributed.api import MemoryLayoutDesc, ObjectKey
from lmcache.v1.distributed.storage_manager import StorageManager
from lmcache.v1.gpu_connector.mock_gpu_connector import MockGPUConnector
from lmcache.v1.metadata import LMCacheMetadata
from lmcache.v1.token_database import ChunkedTokenDatabase

from .rounds import expect
from .settings import CHUNK_TOKENS, GIB

MODEL, DTYPE = "bench", torch.bfloat16


def shape_of(chunk_bytes: int) -> Any:
    """Keys and values of one layer, as wide as makes this size."""
    return torch.Size([2, 1, CHUNK_TOKENS, chunk_bytes // (2 * CHUNK_TOKENS * DTYPE.itemsize)])


class Embedded:
    def __init__(self, chunk_bytes: int, chunks: int, **options: Any) -> None:
        self.shape = shape_of(chunk_bytes)
        pool = (chunks + 1) * chunk_bytes / GIB
        config = LMCacheEngineConfig.from_defaults(
            chunk_size=CHUNK_TOKENS, max_local_cpu_size=pool, **options
        )
        kv_shape = (1, 2, CHUNK_TOKENS, 1, self.shape[-1])
        metadata = LMCacheMetadata(MODEL, 1, 1, 0, 0, DTYPE, kv_shape, role="worker")
        hasher, device = ChunkedTokenDatabase(config, metadata), MockGPUConnector(kv_shape)
        # The last two broadcast between ranks, of which there is one.
        self.engine = LMCacheEngine(config, metadata, hasher, device, None, None)
        self.engine.post_init()
        self.storage = self.engine.storage_manager

    @staticmethod
    def key(number: int) -> Any:
        return CacheEngineKey(MODEL, 1, 0, hash((MODEL, number)), DTYPE)

    def allocate(self, count: int) -> list[Any]:
        objects = [self.storage.allocate(self.shape, DTYPE) for _ in range(count)]
        expect(all(each is not None for each in objects), "room in LMCache's pool")
        return objects


class Core:
    def __init__(self, chunk_bytes: int, chunks: int) -> None:
        self.layout = MemoryLayoutDesc([shape_of(chunk_bytes)], [DTYPE])
        # It starts to evict well before it is full.
        size = 2 * chunks * chunk_bytes
        memory = core_config.L1MemoryManagerConfig(size, use_lazy=False, shm_name="")
        ram, eviction = core_config.L1ManagerConfig(memory), core_config.EvictionConfig("LRU")
        self.storage = StorageManager(core_config.StorageManagerConfig(ram, eviction))

    @staticmethod
    def key(chunk_hash: bytes) -> Any:
        return ObjectKey(chunk_hash, MODEL, 0)

    def put(self, keys: list[Any]) -> list[Any]:
        objects = self.storage.reserve_write(keys, self.layout)
        expect(len(objects) == len(keys), "room in LMCache's pool")
        self.storage.finish_write(keys)
        return [objects[key] for key in keys]
