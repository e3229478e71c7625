"""Launches a mixture of experts: matrix-vector products for one token, grouped products for more."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import LinearSpec, LinearWeights, Matrix, MoeKernel, MoeSpec, MoeWeights
from engine_kernels.chip import Chip
from engine_kernels.gemm import kernel
from engine_kernels.gemm.operand import Operand, Packed
from engine_kernels.launcher import launch
from engine_kernels.moe import triton_kernels
from engine_kernels.tiles import MatmulTile, MatvecTile, ceil_div, next_power_of_two
from engine_kernels.tuning import MANY_TOKENS, Tiled

_NARROW_EXPERT = 128
_TALL = 128  # tokens


@dataclass(frozen=True)
class Router:
    """`route`'s constants. Experts are laid out as groups × members."""

    groups: int
    group_block: int
    members: int
    member_block: int
    top_groups: int
    top_k: int
    slots: int
    slot_block: int
    width: int
    softmax: bool
    renormalize: bool
    scale: float
    shared_gate: bool
    first: int
    held: int


class Weights(NamedTuple):
    norm: Tensor
    dealt_norm: Tensor | None
    router: kernel.Weights
    normed_router: kernel.Weights
    bias: Tensor | None
    gate_up: Packed
    down: Packed


class Moe(Tiled, MoeKernel):
    name = "moe"
    captures_prefill = True
    skips_padding = True

    def __init__(self, spec: MoeSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip
        routing, hidden = spec.routing, spec.hidden_size
        self._slots, self._held = routing.top_k + spec.shared, len(spec.own)
        members = spec.experts // routing.groups
        self._router = Router(
            groups=routing.groups,
            group_block=next_power_of_two(routing.groups),
            members=members,
            member_block=next_power_of_two(members),
            top_groups=routing.top_groups,
            top_k=routing.top_k,
            slots=self._slots,
            slot_block=next_power_of_two(self._slots),
            width=spec.experts + spec.shared_gate,
            softmax=routing.scoring == "softmax",
            renormalize=routing.renormalize,
            scale=routing.scale,
            shared_gate=spec.shared_gate,
            first=spec.own.start,
            held=self._held,
        )
        # One token's router does the norm itself. More tokens are normalised once, for it and the experts.
        self._one_router, self._many_router = (
            kernel.Linear(
                LinearSpec(
                    in_features=hidden,
                    out_features=self._router.width,
                    dtype=spec.dtype,
                    input_dtype=spec.residual_dtype if norm else spec.dtype,
                    output_dtype=torch.float32,
                    norm=norm,
                ),
                chip,
            )
            for norm in (spec.norm, None)
        )
        if chip.native_fp8 and (last := chip.tiles.fp8_experts):
            chip = replace(chip, tiles=replace(chip.tiles, fp8_matmul=(*chip.tiles.fp8_matmul[:-1], last)))
        self._gate_up = Operand(spec.gate_up_format, hidden, spec.dtype, chip)
        self._down = Operand(spec.down_format, spec.expert_size, spec.dtype, chip)
        first = self._gate_up.matvec_tile(self._slots * 2 * spec.expert_size, gated=True)
        second = self._down.matvec_tile(self._slots * hidden, gated=False)
        self._matvecs = (first, second) if first and second else None
        self.rounds_inputs = self._gate_up.packing.fp8_inputs or self._down.packing.fp8_inputs
        self._options, self._dies = chip.tiles.dot_options, chip.dies
        # Both products work through one list of tiles, so they need tiles of as many tokens.
        ups, downs = ({tile.tokens: tile for tile in each.matmul_tiles} for each in (self._gate_up, self._down))
        self._tiles = [(up, downs[tokens]) for tokens, up in ups.items() if tokens in downs]
        if spec.expert_size < _NARROW_EXPERT and len(self._tiles) > 1:
            self._tiles.pop()  # the compiler unrolls so short a loop, and the largest tile then spills
        changes = (max(self._most_tokens(up), 1) + 1 for up, _ in self._tiles[:-1])
        self.variants = tuple(sorted({*self._many_router.variants, *changes}))

    def describe(self) -> str:
        parts = (self._gate_up.packing, self._down.packing, self._matvecs, self._tiles, self._many_router.describe())
        return " ".join(map(str, parts))

    def _tiles_in_use(self) -> dict[str, int]:
        used, operand = {self._gate_up.matvec_setting: 1} if self._matvecs else {}, self._gate_up
        for tile, _ in self._tiles:
            tokens = self._most_tokens(tile) if tile != self._tiles[-1][0] else max(self.variants[-1], MANY_TOKENS)
            setting = f"{operand.matmul_setting}.{operand.matmul_tiles.index(tile)}"
            used["fp8_experts" if tile is self._chip.tiles.fp8_experts else setting] = max(tokens, 2)
        return used

    def pack(self, weights: MoeWeights) -> Weights:
        router = LinearWeights(Matrix(weights.router), norm=weights.norm)
        routers = self._many_router.pack(router), self._one_router.pack(router)
        matrices = self._gate_up.pack(weights.gate_up), self._down.pack(weights.down)
        dealt = self._gate_up.deal(weights.norm, self._matvecs[0] if self._matvecs else None)
        return Weights(weights.norm, dealt, *routers, weights.router_bias, *matrices)

    def __call__(self, x: Tensor, packed: Weights, out: Tensor, positions: Tensor | None = None) -> None:
        tokens, hidden = x.shape
        choices = x.new_empty(tokens, self._slots, dtype=torch.int32)
        if self._matvecs and tokens == 1:
            parts = self._one_token(x, packed, positions, choices, *self._matvecs)
        else:
            parts = self._many_tokens(x, packed, positions, choices)
        grid = (tokens, ceil_div(hidden, 1024))
        launch(triton_kernels.combine, grid, parts, choices, out, HIDDEN=hidden, SLOTS=self._slots, BLOCK=1024)

    def _most_tokens(self, tile: MatmulTile) -> int:
        """The largest batch in which an average expert's queue still leaves a third of this tile spare."""
        return 2 * tile.tokens * self.spec.experts // (3 * self.spec.routing.top_k)

    def _route(
        self,
        logits: Tensor,
        packed: Weights,
        positions: Tensor | None,
        choices: Tensor,
        counts: Tensor | None,
        queues: Tensor | None,
    ) -> Tensor:
        tokens = logits.shape[0]
        weights = logits.new_empty(tokens, self._slots)
        # A stand-in for absent positions keeps this one compiled kernel.
        padding = (choices, 0) if positions is None else (positions, 1)
        given = (logits, packed.bias, *padding, choices, weights, counts, queues, tokens)
        launch(triton_kernels.route, (tokens,), *given, ROUTER=self._router, num_warps=1)
        return weights

    def _one_token(
        self, x: Tensor, packed: Weights, positions: Tensor | None, choices: Tensor, up: MatvecTile, down: MatvecTile
    ) -> Tensor:
        spec, slots = self.spec, self._slots
        logits = x.new_empty(1, self._router.width, dtype=torch.float32)
        self._one_router(x, packed.normed_router, logits)
        weights = self._route(logits, packed, positions, choices, None, None)
        inner, parts = x.new_empty(slots, spec.expert_size, dtype=spec.dtype), logits.new_empty(slots, spec.hidden_size)
        launch(
            triton_kernels.few_gate_up,
            (ceil_div(2 * spec.expert_size, up.rows), slots),
            *(x, packed.dealt_norm, *packed.gate_up, choices, inner),
            EPSILON=spec.norm.epsilon,
            PACKING=self._gate_up.packing,
            OUTPUTS=spec.expert_size,
            DEALT=self._gate_up.deals(up),
            **up.constants,
        )
        launch(
            triton_kernels.few_down,
            (ceil_div(spec.hidden_size, down.rows), slots),
            *(inner, *packed.down, choices, weights, parts),
            PACKING=self._down.packing,
            OUTPUTS=spec.hidden_size,
            DEALT=self._down.deals(down),
            **down.constants,
        )
        return parts

    def _many_tokens(self, x: Tensor, packed: Weights, positions: Tensor | None, choices: Tensor) -> Tensor:
        spec, tokens, held = self.spec, x.shape[0], self._held
        normed, logits = (
            torch.empty_like(x, dtype=spec.dtype),
            x.new_empty(tokens, self._router.width, dtype=torch.float32),
        )
        inputs = self._gate_up.prepare(x, packed.norm, spec.norm.epsilon, keep=normed)
        self._many_router(normed, packed.router, logits)
        counts, queues = x.new_zeros(held, dtype=torch.int32), x.new_empty(held, tokens, dtype=torch.int32)
        weights = self._route(logits, packed, positions, choices, counts, queues)

        up, down = next((pair for pair in self._tiles if tokens <= self._most_tokens(pair[0])), self._tiles[-1])
        # The smaller tiles wait for memory, so less arithmetic would not pay for the longer compile.
        short = up.tokens // 2 if up.tokens >= _TALL else 0
        pairs = tokens * self._slots
        busy = min(pairs, held)  # each may end on a tile that is all but empty
        most_tiles = busy + (pairs - busy) // up.tokens
        tiles = counts.new_empty(1 + 2 * most_tiles)
        launch(
            triton_kernels.list_tiles,
            (held,),
            counts,
            tiles,
            EXPERTS=held,
            BLOCK=next_power_of_two(held),
            TOKENS=up.tokens,
            num_warps=1,
        )

        def multiply(
            operand: Operand, tile: MatmulTile, given: tuple[object, ...], weights: Tensor | None, out: Tensor
        ) -> None:
            launch(
                triton_kernels.grouped,
                (most_tiles * ceil_div(out.shape[1] * (2 if weights is None else 1), tile.rows),),
                *(*given, counts, queues, tiles, weights, out, tokens),
                PACKING=operand.packing,
                OUTPUTS=out.shape[1],
                SLOTS=self._slots,
                DIES=self._dies,
                SHORT=short,
                **tile.constants,
                **self._options,
            )

        inner, parts = normed.new_empty(pairs, spec.expert_size), x.new_empty(pairs, spec.hidden_size)
        multiply(self._gate_up, up, (*inputs, *packed.gate_up), None, inner)
        multiply(self._down, down, (*self._down.prepare(inner), *packed.down), weights, parts)
        return parts
