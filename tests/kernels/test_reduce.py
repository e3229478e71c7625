"""The reduce kernels, against float64."""

import pytest
import torch

from engine.model.reference.reduce import Reduce as Reference
from engine.plugin import Norm, ReduceSpec, ReduceWeights, require_close
from engine_kernels.reduce.kernel import Reduce
from support.plugins import DEVICE


class EqualRanks:
    """A group in which every rank has the same update."""

    rank, size = 0, 4

    def __init__(self):
        self.sent = []

    def all_reduce(self, partial):
        self.sent.append(partial.dtype)
        partial *= self.size


def rms_norm(x, weight, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt() * weight


@pytest.mark.parametrize("make", [Reference, Reduce], ids=["reference", "triton"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("hidden_size", "post_norm", "norm"), [(1100, 0, 0), (72, 0, 1), (2100, 1, 1)])
def test_it_adds_the_sum_and_sends_16_bits(make, dtype, hidden_size, post_norm, norm):
    torch.manual_seed(0)
    wide = torch.float32 if dtype == torch.float16 else dtype
    norms = {"post_norm": Norm(4.0) if post_norm else None, "norm": Norm(0.5) if norm else None}
    spec = ReduceSpec(hidden_size=hidden_size, ranks=4, dtype=dtype, residual_dtype=wide, **norms)
    sizes = torch.tensor([[0.01], [1], [1e5]], device=DEVICE)  # the last is beyond fp16
    update, residual = ((torch.randn(3, hidden_size, device=DEVICE) * sizes).to(wide) for _ in range(2))
    first, second = 1 + 0.3 * torch.randn(2, hidden_size, device=DEVICE)
    total = 4 * update.double()
    expected_residual = residual.double() + (rms_norm(total, first, 4.0) if post_norm else total)
    expected = rms_norm(expected_residual, second, 0.5).to(dtype) if norm else expected_residual.to(wide)

    group = EqualRanks()
    weights = ReduceWeights(first if post_norm else None, second.clone() if norm else None)
    got = make(spec)(update, residual, weights, group)

    assert group.sent == [dtype]
    require_close("result", got, expected, dtype)
    require_close("residual", residual, expected_residual.to(wide), dtype)
    assert not update.any()
