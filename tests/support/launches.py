"""Launches kernels through Triton's real compiler, and a driver that records what a card would be given.

Run it in a process of its own, without the interpreter: python launches.py CHECK CARD
"""

import itertools
import sys
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
import triton
import triton.language as tl

from engine.platform.placement import find_card
from engine.platform.registry import Registry
from engine_kernels import compiler, launch, launcher
from engine_kernels.attention.layout import any_size


class RecordingDriver(compiler.OfflineDriver):
    def __init__(self, target):
        super().__init__(target)
        self.calls = []
        self.stream = 0
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (object(), object(), 0, 0, 1024),
            get_device_properties=lambda _: {"max_shared_mem": 2**16},
            unload_module=lambda _: None,
        )

    def get_current_stream(self, device):
        return self.stream

    def launcher_cls(self, source, metadata):
        def run(x, y, z, stream, function, packed, _metadata, _enter, _exit, *arguments):
            addresses = [each.data_ptr() if isinstance(each, torch.Tensor) else each for each in arguments]
            self.calls.append((x, y, z, stream, function, packed, addresses))

        return run


@dataclass(frozen=True)
class Shape:
    size: int


@triton.jit(do_not_specialize=["offset"])
def fill(out, offset, value, SHAPE: tl.constexpr, FIRST: tl.constexpr = 0):
    if value is not None:
        tl.store(out + offset + FIRST + tl.arange(0, SHAPE.size), value)


def bound_launches_equal_tritons(card):
    driver = RecordingDriver(card)
    triton.runtime.driver.set_active(driver)
    small, large = torch.empty(64), torch.empty(2**29)  # memory that is never touched costs nothing
    tensors = [small, small[4:], small[1:], small.int(), large[:64], any_size(torch.empty(64))]
    cases = [((each, 0, 5), {}) for each in tensors]
    cases += [((small, 0, each), {}) for each in (7, 1, 0, 32, -16, 2**31, 2**31 + 1, 2**63, 1.0, True, None)]
    cases += [((small, 0, 5), each) for each in ({"FIRST": 2}, {"num_warps": 2}, {"SHAPE": Shape(8)})]
    cases += [((small, each, 5), {}) for each in (1, 3, 2**31)]
    with mock.patch.object(torch.Tensor, "is_cuda", True):
        for repeat, (arguments, constants) in itertools.product(range(3), cases):
            constants = {"SHAPE": Shape(16)} | constants
            grid, driver.stream = (3, 4, 5)[: 1 + repeat], repeat
            fill[grid](*arguments, **compiler.prepare_constants(fill, arguments, constants))
            with mock.patch.object(fill, "run", wraps=fill.run) as through_triton:
                launch(fill, grid, *arguments, **constants)
            assert driver.calls[-1] == driver.calls[-2], (arguments, constants)
            assert not (repeat == 2 and through_triton.called), (arguments, constants)
        for first in (0, 2, 0, 2):  # a constant that is given by position is not in the key
            shape = compiler.prepare_constants(fill, (), {"SHAPE": Shape(16)})["SHAPE"]
            fill[(1,)](small, 0, 5, shape, first)
            launch(fill, (1,), small, 0, 5, shape, first)
            assert driver.calls[-1] == driver.calls[-2]
    with mock.patch.object(fill, "run", wraps=fill.run) as through_triton:
        for _ in range(2):  # only Triton tells that a pointer is the host's
            launch(fill, (1,), small, 0, 5, SHAPE=Shape(16))
    assert through_triton.call_count == 2


@triton.jit
def add_dot(a, b, c, K: tl.constexpr):
    rows, inner = tl.arange(0, 32), tl.arange(0, K)
    outputs = c + rows[:, None] * 32 + rows[None, :]
    left = tl.load(a + rows[:, None] * K + inner[None, :])
    right = tl.load(b + inner[:, None] * 32 + rows[None, :])
    tl.store(outputs, tl.dot(left, right, tl.load(outputs)))


def no_dot_halves_its_accumulator(card):
    builds = launcher.compile_only(card)
    depths = [(torch.float16, 16), (torch.float8_e4m3fnuz, 32)][: 1 + (card.arch == "gfx942")]
    for dtype, shallow in depths:
        arguments = (torch.empty(1, dtype=dtype), torch.empty(1, dtype=dtype), torch.empty(1))
        for depth in (shallow, 2 * shallow):
            launch(add_dot, (1,), *arguments, K=depth, kpack=2, matrix_instr_nonkdim=16)
            options = dict(builds[-1].tile)
            ir = add_dot.warmup(*arguments, grid=(1,), **options).asm["llir"]
            assert "llvm.amdgcn.mfma" in ir
            assert "fmul" not in ir, (dtype, depth)  # the source multiplies nothing outside the dot
        assert options["kpack"] == 2  # the deeper dot keeps it
    assert launcher.count_launches() == 2 * len(depths)


if __name__ == "__main__":
    globals()[sys.argv[1]](find_card(Registry.load(), sys.argv[2])[1])
