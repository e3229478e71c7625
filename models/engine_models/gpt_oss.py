"""gpt-oss: attention sinks, a window on every other layer, and experts with biases and a clamped gate, in MXFP4."""

import dataclasses
from typing import Annotated, Literal

import msgspec
import torch
from torch import Tensor

from engine.layers import (
    Activation,
    Architecture,
    Config,
    Context,
    Decoder,
    DecoderConfig,
    Model,
    Moe,
    MoeNames,
    Reader,
    RmsNorm,
    Rope,
    Routing,
    Size,
    Stored,
    Sublayer,
)
from engine.plugin import MoeKernel, QuantizationMethod, RowMajor, WeightFormat

_GROUP_BYTES = 16
_STACKS = (".experts.gate_up_proj", ".experts.down_proj")
_YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}
_MXFP4 = RowMajor(WeightFormat("mxfp4", 32), values="weight_blocks", scales="weight_scales")

MXFP4 = QuantizationMethod("mxfp4", lambda _: [(lambda module: module.endswith(_STACKS), _MXFP4)])
"""gpt-oss's own method, which quantizes only its stacked experts."""


class GptOssConfig(DecoderConfig, kw_only=True):
    num_local_experts: Size
    num_experts_per_tok: Size = 4
    sliding_window: Size | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    swiglu_limit: Annotated[float, msgspec.Meta(gt=0)] = 7.0

    def window(self, index: int) -> int | None:
        slides = self.layer_types[index] == "sliding_attention" if self.layer_types else index % 2 == 0
        return self.sliding_window if slides else None


def _as_stored(part: Stored) -> Stored:
    """The shard of the checkpoint that covers a tensor in `Moe`'s layout.

    The checkpoint alternates gate and up rows, gives MXFP4 groups a dimension, and transposes 16-bit experts.
    """
    if ".experts." not in part.name:
        return part
    rows, columns = part.ranges
    if part.name.endswith("_bias"):
        return dataclasses.replace(part, columns=_both_halves(part, columns, part.shape[1]))
    experts, outputs, inputs = part.shape
    rows = _both_halves(part, rows, outputs)
    if part.name.endswith("_blocks"):
        groups = range(columns.start // _GROUP_BYTES, -(-columns.stop // _GROUP_BYTES))
        shape = (experts, outputs, inputs // _GROUP_BYTES, _GROUP_BYTES)
        return dataclasses.replace(part, shape=shape, rows=rows, columns=groups)
    if part.name.endswith("_scales"):
        return dataclasses.replace(part, rows=rows)
    return dataclasses.replace(part, shape=(experts, inputs, outputs), rows=columns, columns=rows)


def _both_halves(part: Stored, outputs: range, count: int) -> range:
    """For some gate rows or some up rows, the stored rows that hold both."""
    if "gate_up_proj" not in part.name:
        return outputs
    first = 2 * (outputs.start % (count // 2))
    return range(first, first + 2 * len(outputs))


class _InMoeLayout(Reader):
    """Reads the experts as if they were stored as other models' are."""

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.device, reader.positions)
        self._reader = reader

    def holds(self, name: str) -> bool:
        return self._reader.holds(name)

    def fetch(self, part: Stored, dtype: torch.dtype | None = None) -> Tensor:
        values = self._reader.fetch(_as_stored(part), dtype)
        rows, columns = part.ranges[0], part.ranges[-1]
        if part.name.endswith("_blocks"):
            values = values.flatten(1)[:, columns.start % _GROUP_BYTES :][:, : len(columns)]
        elif part.name.endswith(_STACKS):
            values = values.T
        if part.name.endswith("gate_up_proj_bias"):
            return values[:, 2 * columns.start // part.shape[1] :: 2]
        return values[2 * rows.start // part.shape[1] :: 2] if "gate_up_proj" in part.name else values


class Experts(Moe):
    """A `Moe` that reads gpt-oss's layout."""

    @property
    def stored(self) -> list[Stored]:
        return list(map(_as_stored, super().stored))

    def load(self, reader: Reader, kernel: MoeKernel) -> None:
        super().load(reader if reader.invents else _InMoeLayout(reader), kernel)


def build_gpt_oss(config: Config, context: Context) -> Model:
    config = config.with_defaults(attention_bias=True, head_dim=64, rms_norm_eps=1e-5, sliding_window=128)
    if not config.values.keys() & {"rope_parameters", "rope_scaling"}:
        config = config.with_defaults(rope_scaling=_YARN)
    gpt = config.read(GptOssConfig)
    gpt.check_per_layer("layer_types")
    rope = Rope(config.with_defaults(rope_theta=150000.0), gpt.head_size)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return gpt.attention(context, f"{block}.self_attn", norm, rope=rope, window=gpt.window(index), sinks=True)

    def experts(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return Experts(
            context,
            f"{block}.mlp",
            norm=norm,
            hidden_size=gpt.hidden_size,
            expert_size=gpt.intermediate_size,
            experts=gpt.num_local_experts,
            routing=Routing(top_k=gpt.num_experts_per_tok, logit_bias=True),
            stacked=True,
            names=MoeNames(router="router"),
            activation=Activation(alpha=1.702, limit=gpt.swiglu_limit, up_offset=1.0),
            expert_bias=True,
        )

    return Decoder(context, gpt, attention, experts, max_length=rope.max_length)


ARCHITECTURES = [Architecture("GptOssForCausalLM", build_gpt_oss)]
WEIGHT_FORMATS = [MXFP4]
