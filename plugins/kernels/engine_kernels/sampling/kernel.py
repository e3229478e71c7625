"""Launches the two sampling kernels."""

import torch
from torch import Tensor

from engine.plugin import SamplingBatch, SamplingKernel
from engine_kernels.launcher import launch
from engine_kernels.sampling import triton_kernels
from engine_kernels.tiles import ceil_div, next_power_of_two

_WIDTH, _AT_ONCE = 128, 16


class Sampler(SamplingKernel):
    name = "sampling"
    capturable = True
    captures_prefill = True

    def __call__(self, logits: Tensor, batch: SamplingBatch) -> Tensor:
        rows, vocab = logits.shape
        groups = ceil_div(vocab, _WIDTH)
        floats, integers = (
            logits.new_empty(rows, 3, groups),
            logits.new_empty(rows, 2, groups, dtype=torch.int32),
        )
        tokens = integers.new_empty(rows)
        given = (logits, batch.filters, batch.keys, floats, integers)
        shape = {"VOCAB": vocab, "GROUPS": groups, "WIDTH": _WIDTH, "AT_ONCE": _AT_ONCE}
        launch(triton_kernels.summarize, (rows, ceil_div(groups, _AT_ONCE)), *given, **shape)
        launch(
            triton_kernels.pick,
            (rows,),
            *given,
            tokens,
            **shape,
            BLOCK=next_power_of_two(groups),
            num_warps=8,
            num_stages=1,
        )
        return tokens
