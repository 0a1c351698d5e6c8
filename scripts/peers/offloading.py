"""A stand-in for the one part of vLLM's offloading that needs a GPU: the worker that copies.

The connector, its scheduler, its RAM tier and its file tier are vLLM's own. vLLM loads this through
`spec_module_path`.
"""

from typing import Any

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.cpu.spec import CPUOffloadingSpec
from vllm.v1.kv_offload.tiering.spec import TieringOffloadingSpec

from .rounds import expect


class Copier(OffloadingWorker):
    """Copies at once, with a memcpy for each page."""

    def __init__(self, spec: Any, caches: Any) -> None:
        expect(spec.blocks_per_chunk == 1, "one block in a chunk")
        expect(len(caches.group_data_refs) == 1, "a model with one kind of layer")
        self.region = SharedOffloadRegion(
            spec.config.engine_id,
            spec.num_chunks,
            0,
            spec.kv_bytes_per_chunk,
            spec.cpu_page_size_per_worker,
        )
        self.engine = [each.tensor.numpy() for each in caches.tensors]
        self.ram = [
            self.region.create_next_worker_view(it.page_size_bytes).numpy() for it in caches.tensors
        ]
        self.finished: list[TransferResult] = []

    def copy(self, job: int, sources: Any, from_blocks: Any, targets: Any, to_blocks: Any) -> bool:
        blocks = list(
            zip(from_blocks.block_ids.tolist(), to_blocks.block_ids.tolist(), strict=True)
        )
        for source, target in zip(sources, targets, strict=True):
            for source_block, target_block in blocks:
                target[target_block] = source[source_block]
        self.finished.append(TransferResult(job, success=True))
        return True

    def submit_store(self, job_id: int, src_spec: Any, dst_spec: Any) -> bool:
        return self.copy(job_id, self.engine, src_spec, self.ram, dst_spec)

    def submit_load(self, job_id: int, src_spec: Any, dst_spec: Any) -> bool:
        return self.copy(job_id, self.ram, src_spec, self.engine, dst_spec)

    def get_finished(self) -> list[TransferResult]:
        finished, self.finished = self.finished, []
        return finished

    def wait(self, job_ids: set[int]) -> None:
        """Every job has ended by the time it is submitted."""


class Ram(CPUOffloadingSpec):
    def get_worker(self, kv_caches: Any) -> Copier:
        return Copier(self, kv_caches)


class Tiered(TieringOffloadingSpec):
    def get_worker(self, kv_caches: Any) -> Copier:
        return Copier(self, kv_caches)
