"""Dispatch and combine through torch.distributed."""

from torch import Tensor
from torch.nn import functional

from engine.spec.exchange import CombineKernel, DataParallelGroup, DispatchKernel


class AllGather(DispatchKernel):
    name = "all-gather"
    priority = 0
    captures_prefill = True

    def __call__(self, x: Tensor, padded: int, group: DataParallelGroup) -> Tensor:
        gathered = x.new_empty(group.size * padded, x.shape[1])
        group.all_gather_into(gathered, x if len(x) == padded else functional.pad(x, (0, 0, 0, padded - len(x))))
        return gathered


class ReduceScatter(CombineKernel):
    name = "reduce-scatter"
    priority = 0
    captures_prefill = True

    def __call__(self, partial: Tensor, out: Tensor, group: DataParallelGroup) -> None:
        own = partial.new_empty(len(partial) // group.size, partial.shape[1])
        group.reduce_scatter(own, partial)
        out += own[: len(out)]
