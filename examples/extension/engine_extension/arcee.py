"""Arcee's AFM models: Llama, with an MLP that has a squared ReLU in place of a gate."""

from typing import Any, Literal

from torch import Tensor

from engine.layers import (
    Batch,
    Config,
    Context,
    Decoder,
    DecoderConfig,
    Layer,
    Linear,
    Model,
    Reader,
    RmsNorm,
    Rope,
    Stored,
    Sublayer,
)
from engine_extension.relu2 import Relu2Spec

EXAMPLE = {
    "vocab_size": 100,
    "hidden_size": 64,
    "intermediate_size": 200,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
}
"""A small config.json, for the conformance kit."""


class ArceeConfig(DecoderConfig, kw_only=True):
    hidden_act: Literal["relu2"] = "relu2"  # type: ignore[assignment]


class Relu2Mlp(Layer, Sublayer):
    """update = down(relu(up(x))²). Each rank holds a share of the inner size."""

    captures_prefill = True

    def __init__(self, context: Context, config: ArceeConfig, name: str, norm: RmsNorm) -> None:
        inner, hidden = config.intermediate_size, config.hidden_size
        own = context.parallel.share_columns(inner)
        up = Stored(f"{name}.up_proj.weight", (inner, hidden), rows=own)
        down = Stored(f"{name}.down_proj.weight", (hidden, inner), columns=own)
        self._up = Linear(context, [up], bias=config.mlp_bias, norm=norm)
        super().__init__(context, Relu2Spec(size=len(own), dtype=context.dtype), [])
        self._down = Linear(context, [down], bias=config.mlp_bias, residual=True)
        self.reduce = self._down.reduce

    def load(self, reader: Reader, kernel: Any) -> None:
        self._relu2 = kernel

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        self._down.accumulate(self._relu2(self._up(hidden_states)), out)


def build_arcee(config: Config, context: Context) -> Model:
    arcee = config.read(ArceeConfig)
    rope = Rope(config, arcee.head_size)

    def attention(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return arcee.attention(context, f"{block}.self_attn", norm, rope=rope)

    def mlp(index: int, block: str, norm: RmsNorm) -> Sublayer:
        return Relu2Mlp(context, arcee, f"{block}.mlp", norm)

    return Decoder(context, arcee, attention, mlp, max_length=rope.max_length)
