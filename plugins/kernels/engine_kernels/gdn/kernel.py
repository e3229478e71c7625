"""Launches the gated delta rule: the recurrent form for decode and verify rows, the chunked form for prefill rows."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import Batch, DeltaRuleKernel, DeltaRuleSpec, DeltaRuleWeights
from engine_kernels.attention import metadata
from engine_kernels.attention.layout import any_size
from engine_kernels.attention.options import compiler_options
from engine_kernels.chip import Chip
from engine_kernels.functions import Resolved
from engine_kernels.gdn import triton_channels, triton_chunks, triton_steps
from engine_kernels.launcher import launch
from engine_kernels.tiles import ceil_div, dot_size, shrunk
from engine_kernels.triton_layouts import same_register
from engine_kernels.tuning import MANY_TOKENS, Tiled

_SMALLEST_BLOCK = 64  # with values 16 wide, what Triton 3.6 builds for Hopper is wrong, and can fault
_CONV_TOKENS = 32  # to a tile
_GATE_TOKENS = 32  # to a tile, with a decay per channel
_ALIGNMENT = 32  # elements, so that the next slot's loads stay wide
_ELEMENTWISE_BLOCK = 1024
_PROGRAMS_PER_UNIT = 8  # in a captured prefill, where more would mostly find nothing to do


@dataclass(frozen=True)
class Shape:
    """The kernels' compile-time constants. A block is the size before it, padded for a dot."""

    key_heads: int
    value_heads: int
    key_size: int
    key_block: int
    value_size: int
    value_block: int
    conv_kernel: int
    conv_dim: int
    width: int
    conv_offset: int
    """Where in a slot the conv state starts."""
    conv_len: int
    pending_offset: int
    """Where in a slot the draft tokens' pending updates start."""
    slot_size: int
    epsilon: float
    sigmoid_gate: bool
    decays: int
    """How many a value head has: 1, or key_size. The rest is for the latter."""
    rank: int
    has_floor: bool
    decay_floor: float
    same_register: str
    functions: Resolved


class _Gates(NamedTuple):
    """What `expand_gates` makes. Both are None without a decay per channel."""

    log_decays: Tensor | None = None
    z: Tensor | None = None


class _WorkLists(NamedTuple):
    """A step's prefill rows, as query blocks of three sizes."""

    conv_tiles: Tensor
    chunks: Tensor
    rows: Tensor


class DeltaRule(Tiled, DeltaRuleKernel):
    name = "delta rule"
    features = ("output_gate", "channel_decay")
    variants = (1, 2)
    verifies = True
    captures_prefill = True

    def __init__(self, spec: DeltaRuleSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip
        conv_offset = spec.value_heads * spec.key_size * spec.value_size
        conv_len = spec.taps + spec.drafts
        pending_offset = conv_offset + conv_len * spec.channels
        by_channel = spec.channel_decay
        decays = spec.key_size if by_channel else 1
        floor = by_channel.floor if by_channel else None
        pending_size = spec.drafts * spec.value_heads * (spec.key_size + spec.value_size + decays)
        self._shape = Shape(
            key_heads=spec.key_heads,
            value_heads=spec.value_heads,
            key_size=spec.key_size,
            key_block=max(dot_size(spec.key_size), _SMALLEST_BLOCK),
            value_size=spec.value_size,
            value_block=max(dot_size(spec.value_size), _SMALLEST_BLOCK),
            conv_kernel=spec.taps,
            conv_dim=spec.channels,
            width=spec.width,
            conv_offset=conv_offset,
            conv_len=conv_len,
            pending_offset=pending_offset,
            slot_size=pending_offset + ceil_div(pending_size, _ALIGNMENT) * _ALIGNMENT,
            epsilon=spec.norm.epsilon,
            sigmoid_gate=spec.output_gate == "sigmoid",
            decays=decays,
            rank=by_channel.rank if by_channel else 0,
            has_floor=floor is not None,
            decay_floor=floor or 0.0,
            same_register=same_register(chip),
            functions=chip.resolve(),
        )
        self._tile = shrunk(chip.tiles.delta, self._shape.key_block * spec.dtype.itemsize // 256)
        self._options = compiler_options(self._tile, chip)

    def _tiles_in_use(self) -> dict[str, int]:
        return {"delta": MANY_TOKENS}

    def describe(self) -> str:
        return f"{self._tile} {self._options}"

    def allocate(self, slots: int, device: torch.device) -> Tensor:
        return any_size(torch.empty(slots, self._shape.slot_size, dtype=torch.float32, device=device))

    def prepare(self, batch: Batch) -> _WorkLists | None:
        if not metadata.max_prefill_rows(batch):
            return None
        sizes = (_CONV_TOKENS, self._tile.tokens, batch.positions.shape[0])
        return _WorkLists(*(metadata.list_query_blocks(batch, size) for size in sizes))

    def __call__(self, x: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: Batch) -> Tensor:
        out = x.new_empty(x.shape[0], self.spec.value_heads * self.spec.value_size)
        gates = self._expand_gates(x, weights) if self.spec.channel_decay else _Gates()
        if batch.drafts:
            self._verify(x, gates, weights, states, batch, out)
            return out
        results = torch.empty_like(out)
        if metadata.max_decode_rows(batch):
            self._decode(x, gates, weights, states, batch, results)
        if work := batch.prepared(self):
            qkv = self._convolve(x, weights, states, batch, work)
            self._run_chunks(x, gates, qkv, weights, states, batch, work, results)
        block_heads = max(_ELEMENTWISE_BLOCK // self._shape.value_block, 1)
        launch(
            triton_chunks.gated_norm,
            (x.shape[0], ceil_div(self.spec.value_heads, block_heads)),
            *(results, x, gates.z, weights.norm, batch.positions, out),
            SHAPE=self._shape,
            BLOCK_HEADS=block_heads,
        )
        return out

    def _grid(self, batch: Batch, tiles: int, max_items: int) -> tuple[int, int]:
        """The grid for items of `tiles` programs each. A captured step gets just enough programs to fill the card."""
        if batch.counts is None:
            return tiles, max_items
        return tiles, min(max_items, ceil_div(self._chip.target.compute_units * _PROGRAMS_PER_UNIT, tiles))

    def _expand_gates(self, x: Tensor, weights: DeltaRuleWeights) -> _Gates:
        spec = self.spec
        tokens = x.shape[0]
        log_decays = x.new_empty(tokens, spec.value_heads * spec.key_size, dtype=torch.float32)
        z = x.new_empty(tokens, spec.value_heads * spec.value_size)
        tiles = sum(ceil_div(each.shape[1], _SMALLEST_BLOCK) for each in (log_decays, z))
        launch(
            triton_channels.expand_gates,
            (tiles, ceil_div(tokens, _GATE_TOKENS)),
            *(x, weights.gate_up, weights.decay_up, weights.log_rate, weights.bias, z, log_decays, tokens),
            SHAPE=self._shape,
            BLOCK_T=_GATE_TOKENS,
            BLOCK_N=_SMALLEST_BLOCK,
            **(self._options | {"num_stages": 1}),
        )
        return _Gates(log_decays, z)

    def _verify(
        self, x: Tensor, gates: _Gates, weights: DeltaRuleWeights, states: Tensor, batch: Batch, out: Tensor
    ) -> None:
        launch(
            triton_steps.verify_delta,
            (self.spec.value_heads, batch.req_indices.shape[0]),
            *(x, weights.convolution, weights.log_rate, weights.bias, *gates, weights.norm),
            *(states, batch.positions, batch.req_indices, batch.accepted, out),
            SHAPE=self._shape,
            DRAFTS=batch.drafts,
            num_warps=self._tile.step_warps,
            num_stages=1,
        )

    def _decode(
        self, x: Tensor, gates: _Gates, weights: DeltaRuleWeights, states: Tensor, batch: Batch, results: Tensor
    ) -> None:
        block_v = self._shape.value_block // 2
        tiles = self.spec.value_heads * ceil_div(self.spec.value_size, block_v)
        launch(
            triton_steps.decode_delta,
            self._grid(batch, tiles, metadata.max_decode_rows(batch)),
            *(x, weights.convolution, weights.log_rate, weights.bias, gates.log_decays),
            *(states, batch.positions, batch.req_indices, results, *metadata.num_decodes(batch)),
            SHAPE=self._shape,
            BLOCK_V=block_v,
            num_warps=max(self._tile.step_warps // 2, 1),
        )

    def _convolve(self, x: Tensor, weights: DeltaRuleWeights, states: Tensor, batch: Batch, work: _WorkLists) -> Tensor:
        spec = self.spec
        qkv = x.new_empty(x.shape[0], spec.channels)
        for is_qk, heads in ((True, 2 * spec.key_heads), (False, spec.value_heads)):
            launch(
                triton_chunks.prefill_conv,
                self._grid(batch, heads, work.conv_tiles.shape[0]),
                *(x, weights.convolution, states, work.conv_tiles, qkv),
                SHAPE=self._shape,
                IS_QK=is_qk,
                BLOCK_T=_CONV_TOKENS,
                num_warps=8,
            )
        grid = self._grid(batch, ceil_div(spec.channels, _ELEMENTWISE_BLOCK), work.rows.shape[0])
        launch(triton_chunks.update_conv_state, grid, x, states, work.rows, SHAPE=self._shape, BLOCK=_ELEMENTWISE_BLOCK)
        return qkv

    def _run_chunks(
        self,
        x: Tensor,
        gates: _Gates,
        qkv: Tensor,
        weights: DeltaRuleWeights,
        states: Tensor,
        batch: Batch,
        work: _WorkLists,
        results: Tensor,
    ) -> None:
        spec = self.spec
        tile = self._tile
        heads = spec.value_heads
        g = x.new_empty(x.shape[0], heads * self._shape.decays, dtype=torch.float32)
        w, u, qk = (x.new_empty(x.shape[0], heads, size) for size in (spec.key_size, spec.value_size, tile.tokens))
        grid = (heads, work.chunks.shape[0])
        constants = {"SHAPE": self._shape, "CHUNK": tile.tokens, **self._options, "num_stages": 1}
        decayed = None
        if gates.log_decays is None:
            arguments: tuple[Tensor, ...] = (x, qkv, weights.log_rate, weights.bias, work.chunks, g, w, u, qk)
            launch(triton_chunks.solve_chunks, grid, *arguments, **constants)
        else:
            decayed = x.new_empty(x.shape[0], heads, 2, spec.key_size)
            sums_grid = (ceil_div(g.shape[1], _SMALLEST_BLOCK), grid[1])
            launch(
                triton_channels.sum_decays,
                sums_grid,
                gates.log_decays,
                work.chunks,
                g,
                BLOCK=_SMALLEST_BLOCK,
                **constants,
            )
            arguments = (x, qkv, g, work.chunks, decayed, w, u, qk)
            launch(triton_channels.solve_channel_chunks, grid, *arguments, BLOCK_K=_SMALLEST_BLOCK, **constants)
        column_tiles = ceil_div(spec.value_size, tile.columns)
        launch(
            triton_chunks.scan_chunks,
            (column_tiles, heads, self._grid(batch, column_tiles * heads, work.rows.shape[0])[1]),
            *(qkv, decayed, g, w, u, qk, states, work.rows, results),
            SHAPE=self._shape,
            CHUNK=tile.tokens,
            BLOCK_V=tile.columns,
            **self._options,
        )
