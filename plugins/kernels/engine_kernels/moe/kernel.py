"""A mixture of experts: GEMVs for one token, grouped GEMMs for more."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.plugin import LinearSpec, LinearWeights, Matrix, MoeKernel, MoeSpec, MoeWeights, Norm
from engine_kernels.chip import Chip
from engine_kernels.gemm import kernel as linear
from engine_kernels.gemm.operand import Operand
from engine_kernels.launcher import launch
from engine_kernels.moe import triton_gemv, triton_kernels, triton_routing
from engine_kernels.tiles import MatmulTile, MatvecTile, ceil_div, next_power_of_two
from engine_kernels.tuning import MANY_TOKENS, Tiled

_NARROW_EXPERT = 128
_TALL = 128  # tokens
_SUM_BLOCK = 1024
# For a GEMV program that takes every slot.
_SUMMING_ROWS = 16
_SUMMING_WARPS = 4
# For `grouped_down`. Each of its stages holds whole rows, so it takes fewer than the tile says.
_DOWN_MOST_COLUMNS = 256
_DOWN_MOST_ROWS = 64
_DOWN_MOST_STAGES = 3
_DOWN_MOST_STEPS = 16
_DOWN_PROGRAMS_PER_UNIT = 4


@dataclass(frozen=True)
class Router:
    """The routing kernels' constants. Experts are laid out as groups × members, each padded to a power of two."""

    groups: int
    group_block: int
    members: int
    member_block: int
    top_groups: int
    top_k: int
    slots: int
    slot_block: int
    width: int
    """Logits for each token."""
    scoring: str
    renormalize: bool
    scale: float
    shared_gate: bool
    first_local: int
    num_local: int

    @classmethod
    def of(cls, spec: MoeSpec) -> "Router":
        routing = spec.routing
        members = spec.experts // routing.groups
        slots = routing.top_k + spec.shared
        return cls(
            groups=routing.groups,
            group_block=next_power_of_two(routing.groups),
            members=members,
            member_block=next_power_of_two(members),
            top_groups=routing.top_groups,
            top_k=routing.top_k,
            slots=slots,
            slot_block=next_power_of_two(slots),
            width=spec.experts + spec.shared_gate,
            scoring=routing.scoring,
            renormalize=routing.renormalize,
            scale=routing.scale,
            shared_gate=spec.shared_gate,
            first_local=spec.own.start,
            num_local=len(spec.own),
        )


class Weights(NamedTuple):
    norm: Tensor | None
    swizzled_norm: Tensor | None
    router: linear.Weights
    router_with_norm: linear.Weights
    by_expert: tuple[Tensor | None, ...]
    """Routing's bias, logit bias and expert scales, and the table for hash routing."""
    gate_up: tuple[Tensor | None, ...]
    down: tuple[Tensor | None, ...]
    """Both are a `Packed` and a bias."""


class _ByToken(NamedTuple):
    positions: Tensor | None
    token_ids: Tensor | None


class _Routed(NamedTuple):
    """What routing leaves for the grouped GEMMs: see `triton_routing.route`."""

    topk_ids: Tensor
    topk_weights: Tensor
    counts: Tensor
    queues: Tensor


class Moe(Tiled, MoeKernel):
    name = "moe"
    features = (
        *("gate_up_format.new_kind", "down_format.new_kind", "activation", "expert_bias"),
        *("router_norm", "skip_norm", "routing.logit_bias", "routing.expert_scales"),
        *("routing.hashed", "routing.new_scoring"),
    )
    captures_prefill = True
    skips_padding = True

    def __init__(self, spec: MoeSpec, chip: Chip) -> None:
        super().__init__(spec)
        self._chip = chip
        self._router = Router.of(spec)
        # For one token the router's GEMV does the norm. More tokens are normalised once, for it and the experts.
        self._router_gemv = self._router_linear(None if spec.skip_norm else spec.norm)
        self._router_gemm = self._router_linear(None)
        self._gate_up = Operand(spec.gate_up_format, spec.hidden_size, spec.dtype, chip)
        self._down = Operand(spec.down_format, spec.expert_size, spec.dtype, chip)
        self.rounds_inputs = self._gate_up.packing.fp8_inputs or self._down.packing.fp8_inputs
        first = self._gate_up.matvec_tile(self._router.slots * 2 * spec.expert_size, gated=True)
        second = self._down.matvec_tile(self._router.slots * spec.hidden_size, gated=False)
        # One token's down projection also sums the slots, if they are all here and each is one step of its loop.
        self._down_sums = False
        if second and self._router.slots > 1 and spec.held is None and spec.expert_size <= second.columns:
            self._down_sums = True
            most_rows = _SUMMING_ROWS * (2 if self._down.packing.pack_factor > 1 else 1)  # as many bytes
            second = replace(second, rows=min(second.rows, most_rows), warps=_SUMMING_WARPS)
        self._matvecs = (first, second) if first and second else None
        # Both projections cut the same queues, so they need tiles of as many tokens.
        ups = {tile.tokens: (setting, tile) for setting, tile in self._gate_up.expert_tiles.items()}
        downs = {tile.tokens: tile for tile in self._down.expert_tiles.values()}
        self._settings = {tile: setting for setting, tile in ups.values()}
        self._tiles = [(up, downs[up.tokens]) for up in self._settings if up.tokens in downs]
        if spec.expert_size < _NARROW_EXPERT and len(self._tiles) > 1:
            self._tiles.pop()  # the compiler unrolls so short a loop, and the largest tile then spills
        changes = {max(self._most_tokens(up), 1) + 1 for up, _ in self._tiles[:-1]}
        # So few tokens reach too few experts to fill the GPU, and no queue fills more than a slice of the first tile.
        smallest = self._tiles[0][0]
        slices = chip.tiles.slices
        self._sliced = self._gate_up.sliced(slices, smallest.depth) if slices > 1 else None
        self._most_sliced = min(smallest.tokens // slices, self._most_tokens(smallest)) if self._sliced else 0
        changes.add(self._most_sliced + 1)
        self.variants = tuple(sorted({*self._router_gemm.variants, *changes}))

    def _router_linear(self, norm: Norm | None) -> linear.Linear:
        spec = LinearSpec(
            in_features=self.spec.hidden_size,
            out_features=self._router.width,
            dtype=self.spec.dtype,
            input_dtype=self.spec.residual_dtype if norm else self.spec.dtype,
            output_dtype=torch.float32,
            norm=norm,
        )
        # Every rank must round its logits alike, and ranks with other experts are tuned apart.
        return linear.Linear(spec, self._chip.untuned or self._chip)

    def _most_tokens(self, tile: MatmulTile) -> int:
        """The largest batch in which few queues overflow this tile. Long queues vary less, so tall tiles get fuller."""
        filled = 4 / 5 if tile.tokens >= _TALL // 2 else 2 / 3
        return int(filled * tile.tokens * self.spec.experts / self.spec.routing.top_k)

    def describe(self) -> str:
        operands = (self._gate_up.describe(), self._down.describe())
        tiles = (self._matvecs, self._tiles, self._most_sliced, self._chip.tiles.resident_bytes)
        return " ".join(map(str, (*operands, *tiles, self._router_gemm.describe())))

    def _current_name(self, setting: str) -> str:
        name = self._gate_up.current_name(setting)
        tiles = self._chip.tiles
        for kind in ("", "fp8_", "int4_"):
            last = len(getattr(tiles, f"{kind}matmul")) - 1
            if name == f"{kind}matmul.{last}" and getattr(tiles, f"{kind}experts"):
                return f"{kind}experts"
        return name

    def _tiles_in_use(self) -> dict[str, int]:
        used = {self._gate_up.matvec_setting: 1} if self._matvecs else {}
        for tile, _ in self._tiles:
            tokens = self._most_tokens(tile) if tile != self._tiles[-1][0] else max(self.variants[-1], MANY_TOKENS)
            used[self._settings[tile]] = max(tokens, 2)
        return used

    def pack(self, weights: MoeWeights) -> Weights:
        norm = None if self.spec.skip_norm else weights.norm
        router = LinearWeights(Matrix(weights.router), norm=weights.router_norm if self.spec.router_norm else norm)
        return Weights(
            norm=norm,
            swizzled_norm=self._gate_up.swizzle(norm, self._matvecs[0] if self._matvecs else None),
            router=self._router_gemm.pack(router),
            router_with_norm=self._router_gemv.pack(router),
            by_expert=(weights.router_bias, weights.logit_bias, weights.expert_scales, weights.token_experts),
            gate_up=(*self._gate_up.pack(weights.gate_up), weights.gate_up_bias),
            down=(*self._down.pack(weights.down), weights.down_bias),
        )

    def __call__(
        self, x: Tensor, packed: Weights, out: Tensor, positions: Tensor | None = None, token_ids: Tensor | None = None
    ) -> None:
        by_token = _ByToken(positions, token_ids)
        if self._matvecs and x.shape[0] == 1:
            self._one_token(x, packed, out, by_token, *self._matvecs)
        else:
            self._many_tokens(x, packed, out, by_token)

    def _one_token(
        self, x: Tensor, packed: Weights, out: Tensor, by_token: _ByToken, up: MatvecTile, down: MatvecTile
    ) -> None:
        spec = self.spec
        slots = self._router.slots
        logits = self._router_gemv.partials(x, packed.router_with_norm)
        topk_ids, topk_weights = self._route(logits, packed.by_expert, by_token, None, None)
        inner = x.new_empty(slots, spec.expert_size, dtype=spec.dtype)
        launch(
            triton_gemv.matvec_gate_up,
            (ceil_div(2 * spec.expert_size, up.rows), slots),
            *(x, packed.swizzled_norm, *packed.gate_up, topk_ids, inner),
            EPSILON=spec.norm.epsilon,
            ACTIVATION=spec.activation,
            PACKING=self._gate_up.packing,
            N=spec.expert_size,
            SWIZZLED=self._gate_up.swizzles(up),
            **up.constants,
        )
        sums = self._down_sums
        results = out if sums else logits.new_empty(slots, spec.hidden_size)
        launch(
            triton_gemv.matvec_down,
            (ceil_div(spec.hidden_size, down.rows), 1 if sums else slots),
            *(inner, *packed.down, topk_ids, topk_weights, results),
            PACKING=self._down.packing,
            N=spec.hidden_size,
            SLOTS=slots if sums else 1,
            SWIZZLED=self._down.swizzles(down),
            **down.constants,
        )
        if not sums:
            self._sum(results, topk_ids, out)

    def _many_tokens(self, x: Tensor, packed: Weights, out: Tensor, by_token: _ByToken) -> None:
        spec = self.spec
        tokens = x.shape[0]
        counts = x.new_empty(next_power_of_two(self._router.num_local), dtype=torch.int32)
        if spec.skip_norm:
            normed = x
            inputs = self._gate_up.prepare(x, counters=counts)
            if not self._gate_up.packing.fp8_inputs:  # nothing was launched
                counts.zero_()
        else:
            normed = torch.empty_like(x, dtype=spec.dtype)
            inputs = self._gate_up.prepare(x, packed.norm, spec.norm.epsilon, normed=normed, counters=counts)
        queues = counts.new_empty(self._router.num_local, tokens)
        if spec.router_norm:
            logits = self._router_gemv.partials(x, packed.router_with_norm)
        else:
            logits = self._router_gemm.partials(normed, packed.router)
        routed = _Routed(*self._route(logits, packed.by_expert, by_token, counts, queues), counts, queues)
        up, down = next((pair for pair in self._tiles if tokens <= self._most_tokens(pair[0])), self._tiles[-1])
        inner = normed.new_empty(tokens * self._router.slots, spec.expert_size)
        results = out.new_empty(tokens * self._router.slots, spec.hidden_size)
        self._grouped(self._gate_up, up, (*inputs, *packed.gate_up), routed, inner, gated=True)
        if self._keeps_inputs(down):
            self._grouped_down(down, inner, packed.down, routed, results)
        else:
            self._grouped(self._down, down, (*self._down.prepare(inner), *packed.down), routed, results, gated=False)
        self._sum(results, routed.topk_ids, out)

    def _route(
        self,
        logits: Tensor,
        by_expert: tuple[Tensor | None, ...],
        by_token: _ByToken,
        counts: Tensor | None,
        queues: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        tokens, split_k, _ = logits.shape
        topk_ids = logits.new_empty(tokens, self._router.slots, dtype=torch.int32)
        topk_weights = logits.new_empty(tokens, self._router.slots)
        # A stand-in for absent positions, because None would compile a second kernel.
        padding = (topk_ids, 0) if by_token.positions is None else (by_token.positions, 1)
        arguments = (logits, *by_expert, by_token.token_ids, *padding, topk_ids, topk_weights, counts, queues, tokens)
        launch(triton_routing.route, (tokens,), *arguments, ROUTER=self._router, SPLIT_K=split_k, num_warps=1)
        return topk_ids, topk_weights

    def _most_tiles(self, routed: _Routed, tile: MatmulTile) -> int:
        pairs = routed.topk_ids.numel()
        busy = min(pairs, self._router.num_local)  # each may end on a tile with one pair
        return busy + (pairs - busy) // tile.tokens

    def _grouped(
        self,
        operand: Operand,
        tile: MatmulTile,
        operands: tuple[Tensor | None, ...],
        routed: _Routed,
        out: Tensor,
        *,
        gated: bool,
    ) -> None:
        width = out.shape[1]
        tokens = routed.queues.shape[1]
        slices = self._chip.tiles.slices if gated and tokens <= self._most_sliced else 1
        launch(
            triton_kernels.grouped,
            (self._most_tiles(routed, tile) * ceil_div(width * (1 + gated) * slices, tile.rows),),
            *(*operands, routed.counts, routed.queues, None if gated else routed.topk_weights),
            *(out, tokens),
            PACKING=self._sliced if slices > 1 else operand.packing,
            ACTIVATION=self.spec.activation,
            N=width,
            SLOTS=self._router.slots,
            SLICES=slices,
            EXPERT_BLOCK=routed.counts.shape[0],
            NUM_XCDS=self._chip.num_xcds,
            # The smaller tiles wait for memory, so less arithmetic would not pay for the longer compile.
            SHORT_M=tile.tokens // 2 if tile.tokens >= _TALL and slices == 1 else 0,
            **self._chip.gemm_constants(tile),
        )

    def _keeps_inputs(self, tile: MatmulTile) -> bool:
        """Whether the down projection can keep a tile's activations, and loop over the weight's rows."""
        spec = self.spec
        if spec.expert_size > _DOWN_MOST_COLUMNS or spec.expert_size % tile.depth or spec.hidden_size % _DOWN_MOST_ROWS:
            return False
        itemsize = 1 if self._down.packing.fp8_inputs else spec.dtype.itemsize
        return tile.tokens * spec.expert_size * itemsize <= self._chip.tiles.resident_bytes

    def _grouped_down(
        self, tile: MatmulTile, x: Tensor, matrix: tuple[Tensor | None, ...], routed: _Routed, out: Tensor
    ) -> None:
        most_tiles = self._most_tiles(routed, tile)
        rows = min(tile.rows, _DOWN_MOST_ROWS)
        stages = min(tile.stages, _DOWN_MOST_STAGES)
        blocks = self.spec.hidden_size // rows
        programs = _DOWN_PROGRAMS_PER_UNIT * self._chip.target.compute_units
        steps = min(ceil_div(blocks, ceil_div(programs, most_tiles)), _DOWN_MOST_STEPS)
        launch(
            triton_kernels.grouped_down,
            (most_tiles * ceil_div(blocks, steps),),
            *(x, *matrix, routed.counts, routed.queues, routed.topk_weights, out, routed.queues.shape[1], steps),
            PACKING=self._down.packing,
            N=self.spec.hidden_size,
            EXPERT_BLOCK=routed.counts.shape[0],
            NUM_XCDS=self._chip.num_xcds,
            BLOCK_M=tile.tokens,
            BLOCK_N=rows,
            BLOCK_K=tile.depth,
            STAGES=stages,
            num_stages=stages,
            num_warps=tile.warps,
            **self._chip.tiles.dot_options,
        )

    def _sum(self, results: Tensor, topk_ids: Tensor, out: Tensor) -> None:
        tokens, hidden_size = out.shape
        launch(
            triton_kernels.moe_sum,
            (tokens, ceil_div(hidden_size, _SUM_BLOCK)),
            *(results, topk_ids, out),
            N=hidden_size,
            SLOTS=self._router.slots,
            SPARSE=self.spec.held is not None,
            BLOCK=_SUM_BLOCK,
        )
