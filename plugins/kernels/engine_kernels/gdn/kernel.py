"""Launches the gated delta rule: a fused kernel for one-token rows, one for drafts, and chunks for the rest."""

from dataclasses import dataclass

import torch
from torch import Tensor

from engine.plugin import Batch, DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine_kernels.attention.layout import any_size
from engine_kernels.chip import Chip
from engine_kernels.gdn import triton_chunks, triton_steps
from engine_kernels.launcher import launch
from engine_kernels.tiles import ceil_div, dot_size, shrunk
from engine_kernels.tuning import MANY_TOKENS, Tiled

_SMALLEST_BLOCK = 64  # with values 16 wide, what Triton 3.6 builds for Hopper is wrong, and can fault
_CONVOLVED_AT_ONCE = 32  # tokens
_ALIGNMENT = 32  # elements, so that the next slot's loads stay wide
_AT_ONCE = 1024  # elements, in the kernels that only move them


@dataclass(frozen=True)
class Shape:
    """The kernels' constants. A block is its size, padded for a dot."""

    key_heads: int
    value_heads: int
    key_size: int
    key_block: int
    value_size: int
    value_block: int
    taps: int
    channels: int
    width: int
    ring: int
    """Where in a slot the convolution's inputs start."""
    lines: int
    notes: int
    """Where the notes on drafts start."""
    slot: int
    epsilon: float


class DeltaRule(Tiled, DeltaRuleKernel):
    name = "delta rule"
    variants = (1, 2)
    verifies = True

    def __init__(self, spec: DeltaRuleSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip
        ring = spec.value_heads * spec.key_size * spec.value_size
        notes = ring + (spec.taps + spec.drafts) * spec.channels
        noted = spec.drafts * spec.value_heads * (spec.key_size + spec.value_size + 1)
        self._shape = Shape(
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_size=spec.key_size,
            key_block=max(dot_size(spec.key_size), _SMALLEST_BLOCK),
            value_size=spec.value_size,
            value_block=max(dot_size(spec.value_size), _SMALLEST_BLOCK),
            taps=spec.taps,
            channels=spec.channels,
            width=spec.width,
            ring=ring,
            lines=spec.taps + spec.drafts,
            notes=notes,
            slot=notes + ceil_div(noted, _ALIGNMENT) * _ALIGNMENT,
            epsilon=spec.norm.epsilon,
        )
        self._tile = shrunk(chip.tiles.delta, self._shape.key_block * spec.dtype.itemsize // 256)
        self._options = chip.tiles.dot_options

    def _tiles_in_use(self) -> dict[str, int]:
        return {"delta": MANY_TOKENS}

    def describe(self) -> str:
        return f"{self._tile} {self._options}"

    def allocate(self, slots: int, device: torch.device) -> Tensor:
        return any_size(torch.empty(slots, self._shape.slot, dtype=torch.float32, device=device))

    def __call__(self, x: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: Batch) -> Tensor:
        out = x.new_empty(x.shape[0], self.spec.value_heads * self.spec.value_size)
        if batch.drafts:
            launch(
                triton_steps.verify_delta,
                (self.spec.value_heads, batch.req_indices.shape[0]),
                *(x, weights.convolution, weights.log_rate, weights.bias, weights.norm),
                *(states, batch.positions, batch.req_indices, batch.accepted, out),
                SHAPE=self._shape,
                DRAFTS=batch.drafts,
                num_warps=self._tile.step_warps,
                num_stages=1,
            )
            return out
        heads, results = self.spec.value_heads, torch.empty_like(out)
        if batch.num_decodes:
            half = self._shape.value_block // 2
            launch(
                triton_steps.step_delta,
                (heads * ceil_div(self.spec.value_size, half), batch.num_decodes),
                *(x, weights.convolution, weights.log_rate, weights.bias),
                *(states, batch.positions, batch.req_indices, results),
                SHAPE=self._shape,
                COLUMNS=half,
                num_warps=max(self._tile.step_warps // 2, 1),
            )
        if x.shape[0] > batch.num_decodes:
            self._run_chunks(x, self._convolve(x, weights, states, batch), weights, states, batch, results)
        at_once = max(_AT_ONCE // self._shape.value_block, 1)
        grid = (x.shape[0], ceil_div(heads, at_once))
        launch(triton_chunks.gated_norm, grid, results, x, weights.norm, out, SHAPE=self._shape, AT_ONCE=at_once)
        return out

    def _convolve(self, x: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: Batch) -> Tensor:
        spec, first = self.spec, batch.num_decodes
        rows, mixed = batch.req_indices.shape[0] - first, x.new_empty(x.shape[0], spec.channels)
        where = (states, batch.positions, batch.req_indices, batch.cu_seqlens_q)
        for keyed, heads in ((True, 2 * spec.key_heads), (False, spec.value_heads)):
            grid = ((x.shape[0] - first) // _CONVOLVED_AT_ONCE + rows, heads)
            given = (x, weights.convolution, *where, mixed, first, rows)
            launch(
                triton_chunks.convolve,
                grid,
                *given,
                SHAPE=self._shape,
                KEYED=keyed,
                TOKENS=_CONVOLVED_AT_ONCE,
                num_warps=8,
            )
        grid = (rows, ceil_div(spec.channels, _AT_ONCE))
        launch(triton_chunks.remember_inputs, grid, x, *where, first, SHAPE=self._shape, BLOCK=_AT_ONCE)
        return mixed

    def _run_chunks(
        self, x: Tensor, mixed: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: Batch, results: Tensor
    ) -> None:
        spec, tile, first = self.spec, self._tile, batch.num_decodes
        tokens, heads, rows = x.shape[0], spec.value_heads, batch.req_indices.shape[0] - first
        sizes = (spec.key_size, spec.value_size, tile.tokens)
        solved = (
            x.new_empty(tokens, heads, dtype=torch.float32),
            *(x.new_empty(tokens, heads, size) for size in sizes),
        )
        launch(
            triton_chunks.solve_chunks,
            ((tokens - first) // tile.tokens + rows, heads),
            *(x, mixed, weights.log_rate, weights.bias, batch.cu_seqlens_q, *solved, first, rows),
            SHAPE=self._shape,
            TOKENS=tile.tokens,
            num_warps=tile.warps,
            num_stages=1,
            **self._options,
        )
        launch(
            triton_chunks.scan_chunks,
            (ceil_div(spec.value_size, tile.columns), heads, rows),
            *(mixed, *solved, states, batch.positions, batch.req_indices, batch.cu_seqlens_q, results, first),
            SHAPE=self._shape,
            **tile.constants,
            **self._options,
        )
