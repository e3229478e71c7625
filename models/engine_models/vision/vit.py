"""The frame that the towers share: pixels to patches, pre-norm transformer blocks, and the merging of patches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine import EngineError
from engine.layers import Context, Layer, Reader, Stored, Tower, head_rows
from engine.plugin import LinearSpec, Norm
from engine_models.vision.layers import Activated, ActivationName, AddNorm, NormKind, RowParallel, SelfAttention, linear
from engine_models.vision.processing import Processor
from engine_ops.encoder import EncoderAttentionSpec, Sequences

_MLP_TOKENS = 16384  # at once; the MLP's activations are the widest, and a picture can have 65,536 patches
_LARGEST_ACTIVATION = 2**31 - 1  # bytes; kernels use 32-bit offsets
_WORKSPACE_BYTES = 2**26  # the most that an encoder operation takes, whatever its tokens


class BlockNames(NamedTuple):
    """What a checkpoint calls the parts of a block, under the block's name."""

    attention_norm: str
    qkv: tuple[str, ...]
    """Three weights, or one with the queries' rows, the keys', then the values'."""
    output: str
    mlp_norm: str
    up: tuple[str, ...]
    """One weight, or a gate and an up projection."""
    down: str
    head_norms: tuple[str, ...] = ()
    post_attention_norm: str | None = None
    post_mlp_norm: str | None = None


@dataclass(frozen=True, kw_only=True)
class Blocks:
    """A tower's transformer blocks, by their sizes and names. Block i is `{name}.{i}`."""

    name: str
    names: BlockNames
    count: int
    hidden_size: int
    intermediate_size: int
    heads: int
    head_size: int
    activation: ActivationName
    norm: NormKind
    final_norm: str | None
    """The norm after the last block. None is one without a weight."""
    bias: bool
    rope_stride: int = 0
    """As in `EncoderAttentionSpec`."""
    scale: float | None = None
    """Of the attention scores. By default, 1 / √head_size."""


class _Block:
    """This rank's heads and MLP columns. Each half ends by adding its update, and applying the next norm."""

    def __init__(self, context: Context, blocks: Blocks, index: int) -> None:
        names, hidden, inner = blocks.names, blocks.hidden_size, blocks.intermediate_size
        block = f"{blocks.name}.{index}"

        def weight(name: str, shape: tuple[int, int], **shard: range) -> Stored:
            return Stored(f"{block}.{name}.weight", shape, shard.get("rows"), shard.get("columns"))

        def add_norm(name: str | None, after: RowParallel, post_norm: str | None) -> AddNorm:
            post_norm = post_norm and f"{block}.{post_norm}"
            return AddNorm(context, name, hidden, blocks.norm, after=after, post_norm=post_norm)

        heads = context.parallel.share_heads(blocks.heads, blocks.heads)
        width = blocks.heads * blocks.head_size
        own = head_rows(heads.own, blocks.head_size)
        if len(names.qkv) == 1:
            thirds = [head_rows(heads.own, blocks.head_size, part * width) for part in range(3)]
            qkv = [weight(names.qkv[0], (3 * width, hidden), rows=rows) for rows in thirds]
        else:
            qkv = [weight(name, (width, hidden), rows=own) for name in names.qkv]
        self._qkv = linear(context, qkv, bias=blocks.bias)
        self.attention_spec = EncoderAttentionSpec(
            heads=len(heads.own),
            head_size=blocks.head_size,
            dtype=context.dtype,
            scale=blocks.scale or blocks.head_size**-0.5,
            rope_stride=blocks.rope_stride,
            head_norm=Norm(blocks.norm.epsilon) if names.head_norms else None,
        )
        self._attention = SelfAttention(context, self.attention_spec, [f"{block}.{name}" for name in names.head_norms])
        output = weight(names.output, (hidden, width), columns=own)
        self._output = RowParallel(context, output, bias=blocks.bias, spare=heads.spare)
        self._mlp_norm = add_norm(f"{block}.{names.mlp_norm}", self._output, names.post_attention_norm)

        own = context.parallel.share_columns(inner)
        self.intermediate_size = len(own)
        up = [weight(name, (inner, hidden), rows=own) for name in names.up]
        self._up = Activated(context, up, blocks.activation, bias=blocks.bias)
        self._down = RowParallel(context, weight(names.down, (hidden, inner), columns=own), bias=blocks.bias)
        is_last = index == blocks.count - 1
        next_norm = blocks.final_norm if is_last else f"{blocks.name}.{index + 1}.{names.attention_norm}"
        self._next_norm = add_norm(next_norm, self._down, names.post_mlp_norm)

    def attend(self, hidden_states: Tensor, residual: Tensor, sequences: Sequences, rope: Tensor | None) -> Tensor:
        return self._mlp_norm(residual, self._output(self._attention(self._qkv(hidden_states), sequences, rope)))

    def mlp(self, hidden_states: Tensor, residual: Tensor) -> Tensor:
        if len(residual) <= _MLP_TOKENS:
            return self._next_norm(residual, self._down(self._up(hidden_states)))
        runs = zip(hidden_states.split(_MLP_TOKENS), residual.split(_MLP_TOKENS), strict=True)
        return torch.cat([self.mlp(*run) for run in runs])


class _Pixels(Layer):
    """Rescales and normalises uint8 pixels, as the processor's settings say."""

    def __init__(self, context: Context, processor: Processor) -> None:
        self._affine = processor.affine
        super().__init__(context, None, [])

    def load(self, reader: Reader, kernel: None) -> None:
        self._scale, self._shift = torch.tensor(self._affine, dtype=torch.float32).to(reader.device)

    def __call__(self, pixels: Tensor) -> Tensor:
        return torch.addcmul(self._shift, pixels, self._scale)


class Vit(Tower):
    """A tower's blocks. A subclass adds the patch embedding before them, and the projector after them.

    `out_features` is the text model's hidden size.
    """

    def __init__(self, context: Context, processor: Processor, blocks: Blocks, out_features: int) -> None:
        if blocks.rope_stride and blocks.head_size % 4:
            raise EngineError(f"config.json: 2-D RoPE cannot split the tower's heads of {blocks.head_size} in four.")
        self.dtype = context.dtype
        self.residual_dtype = context.residual_dtype
        self.processor = processor
        self._layers = context.layers
        self._shape = blocks
        self._out_features = out_features
        # By the whole tower's width, so that all ranks agree.
        widest = max(3 * blocks.heads * blocks.head_size * self.dtype.itemsize, 4 * blocks.hidden_size)
        if (patches := processor.num_patches(processor.largest().grid)) * widest > _LARGEST_ACTIVATION:
            raise EngineError(
                f"A picture may have {patches:,} patches, and the tower takes {_LARGEST_ACTIVATION // widest:,}. "
                "Lower the limit on its size with --mm-processor-kwargs."
            )
        self._pixels = _Pixels(context, processor)
        first_norm = f"{blocks.name}.0.{blocks.names.attention_norm}"
        self._first_norm = AddNorm(context, first_norm, blocks.hidden_size, blocks.norm)
        self._blocks = [_Block(context, blocks, index) for index in range(blocks.count)]

    def patches(self, pixels: Tensor, *, channels_last: bool = False, frames: int = 1) -> Tensor:
        """From [..., height, width, 3] to a normalised row for each patch, row by row.

        A row is laid out as a convolution's weight, [3, frames, size, size], or else as [size, size, 3].
        """
        size = self.processor.patch_size
        squares = self._pixels(pixels).view(-1, size, pixels.shape[-2] // size, size, 3).transpose(1, 2)
        if not channels_last:
            squares = squares.movedim(4, 2)[:, :, :, None].expand(-1, -1, -1, frames, -1, -1)
        rows = torch.empty(squares.shape, dtype=self.dtype, device=pixels.device)
        return rows.copy_(squares).view(-1, 3 * frames * size * size)

    def encode(
        self,
        residual: Tensor,
        rope: Tensor | None = None,
        *,
        tiles: int = 1,
        after_block: Callable[[int], None] | None = None,
    ) -> Tensor:
        """Runs the blocks on `residual`, in place, and returns its final norm. Attention stays within each tile."""
        sequences = Sequences.equal(tiles, len(residual) // tiles, residual.device)
        hidden_states = self._first_norm(residual)
        for index, block in enumerate(self._blocks):
            hidden_states = block.attend(hidden_states, residual, sequences, rope)
            hidden_states = block.mlp(hidden_states, residual)
            if after_block:
                after_block(index)
        return hidden_states

    def peak_bytes(self, grid: tuple[int, ...]) -> int:
        """The costliest stage, with the temporaries of the reference kernels, which are larger than Triton's."""
        shape, block, item = self._shape, self._blocks[0], self.dtype.itemsize
        patches, features = self.processor.num_patches(grid), self.processor.num_features(grid)
        hidden, width, inner = shape.hidden_size, block.attention_spec.width, block.intermediate_size
        row = hidden * self.residual_dtype.itemsize
        widened = 4 * (self.residual_dtype != self.dtype)  # the reference's copy of a row-parallel GEMM's input
        pixels = 3 * self.processor.patch_size**2

        embedding = patches * max(pixels * (4 + 2 * item), 2 * item * (pixels + hidden), hidden * (item + 8))
        attention = patches * max(6 * width * item + 40 * shape.head_size, width * (item + widened) + 3 * row)
        mlp = min(patches, _MLP_TOKENS) * (inner * (len(shape.names.up) * 2 * item + item + widened) + 3 * row)
        mlp += patches * 2 * hidden * item
        projector = patches * hidden * 4 * item + features * 3 * self._out_features * item
        held = patches * (row + hidden * item + 4 * shape.head_size)  # the residual, its norm, and the RoPE table
        results = (2 * self.depth - 1) * features * self._out_features * item
        weight = max(_weight_copy_bytes(layer.spec) for layer in self._layers if isinstance(layer.spec, LinearSpec))
        return max(embedding, held + results + max(attention, mlp, projector)) + weight + _WORKSPACE_BYTES


def _weight_copy_bytes(spec: LinearSpec) -> int:
    """The most that a GEMM takes for copies of its weight: to dequantize it, or to widen it to its output's dtype."""
    elements = spec.weight_rows * spec.in_features
    if spec.weight_format.kind != "dense":
        return 12 * elements
    return 4 * elements if spec.output_dtype != spec.dtype else 0


def rope_angles(
    grid: tuple[int, ...], head_size: int, theta: float, device: torch.device, *, staggered: bool = False
) -> tuple[Tensor, Tensor]:
    """Each patch's angles for its row and for its column, both [rows, columns, head_size / 4].

    The two share their frequencies, unless `staggered`: rows then take the even ones of a 1-D RoPE, columns the odd.
    """
    rows, columns = grid
    frequencies = 1 / torch.pow(theta, torch.arange(0, head_size, 2, dtype=torch.float32, device=device) / head_size)
    by_row = torch.arange(rows, device=device)[:, None, None] * frequencies[::2]
    by_column = torch.arange(columns, device=device)[None, :, None] * frequencies[int(staggered) :: 2]
    return by_row.expand(-1, columns, -1), by_column.expand(rows, -1, -1)


def rope_table(angles: Tensor) -> Tensor:
    """From the angle of each pair, [rows, columns, ...], to the table that attention takes."""
    angles = angles.flatten(2).flatten(0, 1)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


def squares(x: Tensor, columns: int, size: int) -> Tensor:
    """A view of patches, which come row by row, as [rows / size, columns / size, size, size, hidden_size]."""
    return x.view(-1, size, columns // size, size, x.shape[1]).transpose(1, 2)


def merge(x: Tensor, columns: int, size: int) -> Tensor:
    """Joins each square of size × size patches into one row."""
    return squares(x, columns, size).reshape(-1, size * size * x.shape[1])


def resampled(table: Tensor, grid: tuple[int, ...], mode: str, *, align_corners: bool) -> Tensor:
    """A table of [rows, columns, hidden_size] position embeddings, interpolated to a row for each patch, in fp32.

    It takes one axis at a time, as a GEMM. PyTorch's own interpolation is made for a few channels, not a thousand.
    """

    def weights(axis: int) -> Tensor:
        size = table.shape[axis]
        identity = torch.eye(size, device=table.device)[None, None]
        return functional.interpolate(identity, (grid[axis], size), mode=mode, align_corners=align_corners)[0, 0]

    by_row, by_column = weights(0), weights(1)
    table = table.float()
    if grid[0] <= grid[1]:  # the shorter side goes first, so that a strip makes no large intermediate
        return (by_column @ (by_row @ table.flatten(1)).view(grid[0], *table.shape[1:])).flatten(0, 1)
    return (by_row @ (by_column @ table).flatten(1)).view(-1, table.shape[2])


def locate(context: Context, probe: str, *names: str) -> str:
    """The first of `names` under which the checkpoint has the tensor `probe`, or else the first of all."""
    return next((name for name in names if context.holds(f"{name}.{probe}")), names[0])
