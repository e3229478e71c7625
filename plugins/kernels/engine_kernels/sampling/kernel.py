"""Launches sampling: one kernel that summarizes groups of logits, and one that picks each row's token."""

import torch
from torch import Tensor

from engine.plugin import SamplingBatch, SamplingKernel
from engine_kernels.launcher import launch
from engine_kernels.sampling import triton_kernels
from engine_kernels.tiles import ceil_div, next_power_of_two


class Sampler(SamplingKernel):
    name = "sampling"
    capturable = True
    captures_prefill = True

    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        rows, vocab_size = logits.shape
        num_groups = ceil_div(vocab_size, triton_kernels.GROUP_SIZE.value)
        group_stats = logits.new_empty(rows, 3, num_groups)
        group_ids = logits.new_empty(rows, 2, num_groups, dtype=torch.int32)
        tokens = group_ids.new_empty(rows)
        inputs = (logits, batch.filters, batch.keys, group_stats, group_ids)
        grid = (rows, ceil_div(num_groups, triton_kernels.NOISE_GROUPS.value))
        launch(triton_kernels.summarize, grid, *inputs, VOCAB=vocab_size, GROUPS=num_groups)
        launch(
            triton_kernels.pick,
            (rows,),
            *(*inputs, tokens),
            VOCAB=vocab_size,
            GROUPS=num_groups,
            BLOCK=next_power_of_two(num_groups),
            num_warps=8,
            num_stages=1,
        )
        return tokens
