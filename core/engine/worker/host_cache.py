"""A rank's part of the host tier: pinned memory, and the copies between it and the caches on the device.

Blocks cross through two staging buffers on the device. The steps' stream gathers them from the layers' caches, or
scatters them there, and a second stream copies between staging and the host. So a step waits for the host only for
blocks that it reads, or when more than both buffers' worth is evicted at once.
"""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.model.layers.cached import CachedLayer, StatefulLayer
from engine.planner.plan import Plan
from engine.scheduler.step import Step, Transfer
from engine.spec.cache import KVLayout
from engine.spec.cache_group import STATE, CacheGroup
from engine.utils.errors import EngineError
from engine.worker.staging import upload

STAGING_BYTES = 128 * 2**20  # each; both cross PCIe in about the time of a decode step
_CHUNK_BYTES = 256 * 2**20  # a power of two, to which PyTorch would round a pinned allocation up


def staging_bytes(block_bytes: Mapping[CacheGroup, int]) -> int:
    """The size of each of the two buffers."""
    return max([STAGING_BYTES, *block_bytes.values()])


def check_layouts(plan: Plan) -> None:
    """Raises unless each cache is a run of whole blocks, which can then be copied as bytes."""
    layers = [layer for layer in plan.layers if isinstance(layer, CachedLayer) and layer.spec]
    for layout in {layer.cache_layout(plan.kernel(layer.spec)) for layer in layers if layer.spec}:
        if not _is_block_major(layout):
            raise EngineError(
                f"The cache layout {layout.name} does not keep a block's bytes together, so its blocks cannot be "
                "offloaded. Leave out --kv-offloading-size."
            )


def _is_block_major(layout: KVLayout) -> bool:
    spec = layout.spec
    cache = layout.allocate(3, torch.device("cpu"))
    if not cache.is_contiguous() or cache.nbytes != 3 * layout.page_bytes:
        return False
    blocks = cache.view(-1).view(torch.uint8).view(3, -1).zero_()
    entries = torch.ones(spec.page_size, spec.vectors, spec.size).to(spec.dtype)
    layout.write(cache, torch.arange(spec.page_size, 2 * spec.page_size), entries)
    return not blocks[::2].any()


class _Group:
    """One cache group's tensors on the device, each as [blocks, words], and its slots on the host."""

    def __init__(self, caches: Sequence[Tensor], num_blocks: int, num_slots: int) -> None:
        as_bytes = [cache.view(-1).view(torch.uint8).view(num_blocks, -1) for cache in caches]
        # Indexing copies an element a thread, so wide ones are faster.
        self.word = torch.int64 if all(each.shape[1] % 8 == 0 for each in as_bytes) else torch.uint8
        self.caches = [each.view(self.word) for each in as_bytes]
        self.widths = [each.shape[1] for each in self.caches]
        self.block_bytes = sum(self.widths) * self.word.itemsize
        self._chunk_slots = max(_CHUNK_BYTES // self.block_bytes, 1)
        sizes = (min(self._chunk_slots, num_slots - first) for first in range(0, num_slots, self._chunk_slots))
        pinned = caches[0].is_cuda
        self._chunks = [torch.empty(size, sum(self.widths), dtype=self.word, pin_memory=pinned) for size in sizes]

    def slot(self, index: int) -> Tensor:
        return self._chunks[index // self._chunk_slots][index % self._chunk_slots]


@dataclass(frozen=True, slots=True)
class _Piece:
    """As much of a transfer as one staging buffer holds."""

    group: _Group
    blocks: list[int]
    slots: list[int]
    rows: Tensor
    """In staging, one for each block."""
    last_use: Any
    """The buffer's event, which each stream waits for before it uses the buffer, and records after."""


class HostCache:
    """Carries out each step's transfers and prefetches."""

    def __init__(
        self, plan: Plan, blocks: Mapping[CacheGroup, int], slots: Mapping[CacheGroup, int], device: torch.device
    ) -> None:
        """`blocks` is in the order in which the scheduler numbers the groups."""
        self._device = device
        self._backend = torch.get_device_module(device)
        self._copy_stream = self._backend.Stream()
        self._groups: dict[int, _Group] = {}
        for index, group in (*enumerate(group for group in blocks if group.paged), (-1, STATE)):
            layers: list[Any] = [layer for layer in plan.layers if layer.cache_group == group]
            if layers and group in slots:
                caches = [layer.states if isinstance(layer, StatefulLayer) else layer.cache for layer in layers]
                self._groups[index] = _Group(caches, len(caches[0]) if group == STATE else blocks[group], slots[group])
        size = staging_bytes(plan.block_bytes)
        self._staging = deque(
            (torch.empty(size, dtype=torch.uint8, device=device), self._backend.Event()) for _ in range(2)
        )
        self._arriving: deque[_Piece] = deque()
        """Pieces that are on their way to staging, and have not been scattered."""

    def run(self, step: Step) -> None:
        """Call it before the step's other work is launched."""
        self._scatter_all()
        for transfer in step.transfers:
            for piece in self._pieces(transfer):
                if transfer.to_host:
                    self._scatter_all()  # a block that has just come may be among these
                    self._store(piece)
                else:
                    self._fetch(piece)
        self._scatter_all()
        for transfer in step.prefetches:
            for piece in self._pieces(transfer):
                self._fetch(piece)

    def release_staging(self) -> list[Tensor]:
        """The two buffers. Whatever is still on its way through them is dropped."""
        self._arriving.clear()
        return [buffer for buffer, _ in self._staging]

    def _pieces(self, transfer: Transfer) -> Iterator[_Piece]:
        if not (group := self._groups.get(transfer.group)):
            return  # it is on other pipeline stages
        most = len(self._staging[0][0]) // group.block_bytes
        for first in range(0, len(transfer.blocks), most):
            if len(self._arriving) == len(self._staging):
                self._scatter(self._arriving.popleft())
            self._staging.rotate()
            buffer, last_use = self._staging[0]
            blocks, slots = transfer.blocks[first : first + most], transfer.slots[first : first + most]
            rows = buffer[: len(blocks) * group.block_bytes].view(group.word).view(len(blocks), -1)
            yield _Piece(group, blocks, slots, rows, last_use)

    def _store(self, piece: _Piece) -> None:
        blocks = upload(piece.blocks, self._device, torch.int64)
        piece.last_use.wait()
        for cache, columns in zip(piece.group.caches, piece.rows.split(piece.group.widths, dim=1), strict=True):
            torch.index_select(cache, 0, blocks, out=columns)
        piece.last_use.record()
        with self._backend.stream(self._copy_stream):
            piece.last_use.wait()
            for row, slot in zip(piece.rows, piece.slots, strict=True):
                piece.group.slot(slot).copy_(row, non_blocking=True)
            piece.last_use.record()

    def _fetch(self, piece: _Piece) -> None:
        with self._backend.stream(self._copy_stream):
            piece.last_use.wait()
            for row, slot in zip(piece.rows, piece.slots, strict=True):
                row.copy_(piece.group.slot(slot), non_blocking=True)
            piece.last_use.record()
        self._arriving.append(piece)

    def _scatter(self, piece: _Piece) -> None:
        blocks = upload(piece.blocks, self._device, torch.int64)
        piece.last_use.wait()
        for cache, columns in zip(piece.group.caches, piece.rows.split(piece.group.widths, dim=1), strict=True):
            cache.index_copy_(0, blocks, columns)
        piece.last_use.record()

    def _scatter_all(self) -> None:
        while self._arriving:
            self._scatter(self._arriving.popleft())
