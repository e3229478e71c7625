"""A block table for each paged cache group, on the host and on the device."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from engine.planner.plan import Plan
from engine.scheduler.step import NewBlocks
from engine.spec.cache_group import FULL, CacheGroup
from engine.worker.staging import ALIGNMENT, Buffers, Indices, Staging, upload

MAX_STAGED_BLOCKS = 4096  # a step with more new blocks sends them in a copy of their own


class BlockTables:
    """The block tables. The host's copy gives the slot mappings, and one scatter a step updates the device's."""

    def __init__(self, plan: Plan, device: torch.device) -> None:
        own = {layer.cache_group for layer in plan.layers if layer.cache_group and layer.cache_group.paged}
        self.groups = sorted(own) or [FULL]
        """This rank's. A batch always has a table, even if no layer reads it."""
        self._block_size = plan.page_size
        self._dcp = plan.parallel.dcp
        self._columns = -(-plan.max_length // plan.page_size)
        size = plan.max_num_seqs * self._columns
        self._stride = -(-size // ALIGNMENT) * ALIGNMENT
        self._host = np.zeros(len(self.groups) * self._stride, np.int32)
        self._device = torch.zeros(len(self._host), dtype=torch.int32, device=device)
        self.on_device: list[Tensor] = [
            table[:size].view(-1, self._columns) for table in self._device.split(self._stride)
        ]
        self.number_groups(self.groups)

    def number_groups(self, groups: Iterable[CacheGroup]) -> None:
        """Takes the whole model's paged groups, in the order in which `NewBlocks.group` counts them."""
        self._own_index = [self.groups.index(group) if group in self.groups else None for group in groups]

    def add(self, new_blocks: Sequence[NewBlocks]) -> list[int]:
        """Updates the host's tables. Returns the changed entries, for `stage`."""
        changed: list[int] = []
        for req_index, group, first, block_ids in new_blocks:
            table = self._own_index[group]
            if table is not None:
                start = table * self._stride + req_index * self._columns + first
                self._host[start : start + len(block_ids)] = block_ids
                changed += range(start, start + len(block_ids))
        return changed

    def stage(self, changed: list[int], staging: Staging) -> None:
        """Puts the changed entries into the step's copy, or sends them now if they are too many."""
        if len(changed) > MAX_STAGED_BLOCKS:
            device = self._device.device
            self._device.scatter_(0, upload(changed, device, torch.int64), upload(self._host[changed].tolist(), device))
        elif changed:
            staging.put("new_block_entries", changed, torch.int64)
            staging.put("new_block_ids", self._host[changed])

    def update_device(self, buffers: Buffers) -> None:
        if "new_block_ids" in buffers:
            self._device.scatter_(0, buffers["new_block_entries"], buffers["new_block_ids"])

    def slot_mapping(self, table: int, req_indices: Indices, positions: Indices) -> Indices:
        columns, offsets = np.divmod(positions, self._block_size)
        blocks = self._host[table * self._stride + req_indices * self._columns + columns]
        slots = np.where(positions < 0, -1, blocks * self._block_size + offsets)
        if self._dcp.size > 1 and self.groups[table] == FULL:
            in_shard, ranks = np.divmod(slots, self._dcp.size)
            return np.where(ranks == self._dcp.rank, in_shard, -1)
        return slots
