"""LMCache's ways to a local disk with O_DIRECT, behind one interface."""

import importlib.util
import os
import queue
import select
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from lmcache.v1.distributed.l2_adapters import create_l2_adapter
from lmcache.v1.distributed.l2_adapters.config import get_l2_adapter_config_class

from .lmcache_stores import Core, Embedded
from .rounds import expect
from .settings import MIB

HAS_RAW_BLOCK = importlib.util.find_spec("lmcache_rust_raw_block_io") is not None
# Its default, and a deeper queue.
THREADS = (4, 16)


class Disk(Protocol):
    """Moves the same chunks each round, between its pool and the disk."""

    def buffers(self) -> list[Any]:
        """Pool objects for all chunks."""

    def write(self, objects: list[Any]) -> None: ...

    def read(self) -> list[Any]: ...

    def release(self, objects: list[Any]) -> None: ...

    def delete(self) -> None: ...


class LocalDisk:
    """The disk tier of the embedded engine."""

    def __init__(self, chunk_bytes: int, chunks: int, threads: int, folder: Path) -> None:
        self.store = Embedded(
            chunk_bytes,
            chunks,
            local_cpu=False,
            local_disk=str(folder),
            # It goes on counting what has been deleted.
            max_local_disk_size=1e6,
            extra_config={"use_odirect": True, "disk_io_threads": threads},
        )
        self.backend = self.store.storage.storage_backends["LocalDiskBackend"]
        self.keys = [Embedded.key(number) for number in range(chunks)]

    def buffers(self) -> list[Any]:
        return self.store.allocate(len(self.keys))

    def write(self, objects: list[Any]) -> None:
        written: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.backend.batched_submit_put_task(self.keys, objects, on_complete_callback=written.put)
        for _ in self.keys:
            written.get(timeout=60)

    def read(self) -> list[Any]:
        objects: list[Any] = self.backend.batched_get_blocking(self.keys)
        expect(all(each is not None for each in objects), "every chunk to hit")
        return objects

    def release(self, objects: list[Any]) -> None:
        for each in objects:
            each.ref_count_down()

    def delete(self) -> None:
        self.backend.batched_remove(self.keys)


class Pool:
    """The RAM of the server's core, which its adapters share."""

    def __init__(self, chunk_bytes: int, chunks: int) -> None:
        self.core = Core(chunk_bytes, chunks)
        self.keys = [Core.key(number.to_bytes(32)) for number in range(chunks)]
        self.objects = self.core.put(self.keys)


class Adapter:
    """A lower tier of the server. It gets the chunks as `tasks` requests at once."""

    def __init__(self, pool: Pool, tasks: int, **options: Any) -> None:
        config = get_l2_adapter_config_class(options["type"]).from_dict(options)
        self.adapter = create_l2_adapter(config, pool.core.storage.l1_memory_desc)
        self.pool, count = pool, min(tasks, len(pool.keys))
        self.tasks = [(pool.keys[n::count], pool.objects[n::count]) for n in range(count)]

    def buffers(self) -> list[Any]:
        return self.pool.objects

    def write(self, objects: list[Any]) -> None:
        pending = {self.adapter.submit_store_task(*task) for task in self.tasks}
        while pending:
            wait_for(self.adapter.get_store_event_fd())
            for task, result in self.adapter.pop_completed_store_tasks().items():
                expect(result.is_successful(), "every chunk to be written")
                pending.remove(task)

    def read(self) -> list[Any]:
        hits = 0
        for task in [self.adapter.submit_load_task(*task) for task in self.tasks]:
            while (result := self.adapter.query_load_result(task)) is None:
                wait_for(self.adapter.get_load_event_fd())
            hits += result.popcount()
        expect(hits == len(self.pool.keys), "every chunk to hit")
        return self.pool.objects

    def release(self, objects: list[Any]) -> None:
        """The pool keeps them for the next turn."""

    def delete(self) -> None:
        self.adapter.delete(self.pool.keys)


def wait_for(event: int) -> None:
    expect(select.select([event], [], [], 60)[0], "an answer within a minute")
    os.eventfd_read(event)


def disks(chunk_bytes: int, chunks: int) -> dict[str, Callable[[Path], Disk]]:
    """What opens each in an empty folder, by its name."""
    pool = Pool(chunk_bytes, chunks)

    def files(kind: str, tasks: int, folder: Path, **more: int) -> Disk:
        return Adapter(pool, tasks, type=kind, base_path=str(folder), use_odirect=True, **more)

    def raw_block(engine: str, threads: int, folder: Path) -> Disk:
        slot, index, device = chunk_bytes + 4096, 4 * MIB, folder / "device"
        with device.open("wb") as file:
            os.posix_fallocate(file.fileno(), 0, index + chunks * slot)
        return Adapter(
            pool,
            threads,
            type="raw_block",
            device_path=str(device),
            slot_bytes=slot,
            meta_total_bytes=index,
            use_odirect=True,
            io_engine=engine,
            num_store_workers=threads,
            num_load_workers=threads,
        )

    found: dict[str, Callable[[Path], Disk]] = {"fs": partial(files, "fs", max(THREADS))}
    for threads in THREADS:
        found[f"local_disk x{threads}"] = partial(LocalDisk, chunk_bytes, chunks, threads)
        found[f"fs_native x{threads}"] = partial(files, "fs_native", 1, num_workers=threads)
        for engine in ("posix", "io_uring") if HAS_RAW_BLOCK else ():
            found[f"raw_block {engine} x{threads}"] = partial(raw_block, engine, threads)
    return found
