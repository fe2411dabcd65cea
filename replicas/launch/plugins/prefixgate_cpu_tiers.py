"""Loaded by vLLM's CPU build, which has tiers but nothing that copies blocks to and from them.

This runs in the engine's interpreter, where prefixgate may not be installed. It is for trying and
testing tiers without a GPU, and takes one block a chunk.
"""

import ctypes

from vllm.v1.kv_offload.base import OffloadingWorker, TransferResult
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm.v1.kv_offload.tiering import spec as tiering


class CpuTiers(tiering.TieringOffloadingSpec):
    def get_worker(self, kv_caches):
        if self._worker is None:
            # The scheduler maps the same files, which 0.35 cuts into segments.
            segments = getattr(tiering, "REGION_SEGMENTS", None)
            region = SharedOffloadRegion(
                self.config.engine_id,
                self.num_chunks,
                0 if self.replicated_layout else self.config.parallel.rank,
                self.kv_bytes_per_chunk,
                self.cpu_page_size_per_worker,
                **({"num_segments": segments} if segments else {}),
            )
            self._worker = _MemoryMover(kv_caches, region)
        return self._worker


class _MemoryMover(OffloadingWorker):
    """Each job is done by the time that it has been submitted."""

    def __init__(self, caches, region):
        self._caches, self._region = caches, region
        self._tier = [region.create_next_worker_view(t.page_size_bytes) for t in caches.tensors]
        self._results = []

    def submit_store(self, job_id, main, tier):
        for main_page, tier_page, size in self._pages(main, tier):
            ctypes.memmove(tier_page, main_page, size)
        return self._finish(job_id)

    def submit_load(self, job_id, tier, main, expedited=False):
        for main_page, tier_page, size in self._pages(main, tier):
            ctypes.memmove(main_page, tier_page, size)
        return self._finish(job_id)

    def _pages(self, main, tier):
        """Addresses and sizes, by group, then layer, then block. 0.35 has worked out the main
        cache's addresses, in that order; 0.32 gives its block ids."""
        addresses = iter(main.ptrs.tolist()) if hasattr(main, "ptrs") else None
        counts = main.group_block_counts if addresses else main.group_sizes
        first = 0
        for count, layers in zip(counts, self._caches.group_data_refs, strict=True):
            for layer in layers:
                pages = self._caches.tensors[layer.tensor_idx].tensor
                slots = self._tier[layer.tensor_idx]
                for at in range(first, first + count):
                    page = next(addresses) if addresses else _row(pages, main.block_ids[at])
                    yield page, _row(slots, tier.block_ids[at]), layer.page_size_bytes
            first += count

    def _finish(self, job_id):
        self._results.append(TransferResult(job_id, True))
        return True

    def get_finished(self):
        results, self._results = self._results, []
        return results

    def wait(self, job_ids):
        """No job is ever under way, so there is nothing to wait for."""

    def make_compute_wait(self, job_ids):
        """There is nothing for the model to wait for either."""

    def shutdown(self):
        self._tier.clear()
        self._region.cleanup()


def _row(tensor, index):
    return tensor.data_ptr() + int(index) * tensor.stride(0) * tensor.element_size()
