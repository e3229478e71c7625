"""The interpreter stops a kernel that would fault a GPU, and no other."""

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.errors import InterpreterError

from engine_kernels import launch
from support.plugins import ON_GPU

pytestmark = pytest.mark.skipif(ON_GPU, reason="it tests the interpreter")


@triton.jit
def copy(source, out, first, reads, writes, ADD: tl.constexpr):
    lanes = tl.arange(0, 8)
    values = tl.load(source + first + lanes, lanes < reads, 0)
    if ADD:
        tl.atomic_add(out + lanes, values, lanes < writes)
    else:
        tl.store(out + lanes, values, lanes < writes)


@pytest.mark.parametrize(
    ("first", "reads", "writes", "add", "verb"),
    [(0, 6, 5, False, "reads"), (-1, 5, 5, False, "reads"), (0, 5, 6, False, "writes"), (0, 5, 6, True, "writes")],
)
def test_one_element_too_far(first, reads, writes, add, verb):
    with pytest.raises(InterpreterError, match=f"lane {verb} outside"):
        launch(copy, (1,), torch.ones(5), torch.zeros(5), first, reads, writes, ADD=add)


def test_masked_lanes_and_the_rest_of_a_views_storage_are_allowed():
    out = torch.zeros(5)
    launch(copy, (1,), torch.arange(5.0)[2:3], out, -2, 5, 5, ADD=False)
    assert out.tolist() == [0, 1, 2, 3, 4]


@triton.jit
def gather(pair, table, out):
    lanes = tl.arange(0, 2)
    tl.store(out + lanes, tl.load(tl.where(lanes == 0, pair[0] + lanes, pair[1] + lanes - 1)))
    tl.store(out + 2, tl.load(tl.load(table).to(out.dtype)))


def test_pointers_from_several_tensors_or_from_a_table_are_allowed():
    one, two, three, out = torch.tensor([1.0]), torch.tensor([2.0]), torch.tensor([3.0]), torch.zeros(3)
    launch(gather, (1,), (one, two), torch.tensor([three.data_ptr()]), out)
    assert out.tolist() == [1, 2, 3]
