"""The frame of a decoder-only transformer: an embedding, blocks of two sublayers, and an LM head."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor

from engine.model.layers.attention import Attention
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.embedding import Embedding, Head
from engine.model.layers.mlp import GatedMlp
from engine.model.layers.model import Model
from engine.model.layers.mtp import Predictor
from engine.model.layers.sublayer import Sublayer
from engine.spec.batch import Batch
from engine.utils.errors import EngineError

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
MakeSublayer = Callable[[int, str, RmsNorm], Sublayer]

_NO_MARKER = nullcontext()
# Where publishers and transformers put a text model: alone, in a multimodal wrapper, or saved without its head.
_TRUNKS = ("model.", "model.language_model.", "language_model.model.", "language_model.", "")


class DecoderConfig(msgspec.Struct, kw_only=True):
    """The keys of config.json that most decoders have. Subclass it to add a model's own, and use `Config.read`."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    num_key_value_heads: Size | None = None
    head_dim: Size | None = None
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    attention_bias: bool = False
    mlp_bias: bool = False
    tie_word_embeddings: bool = False

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    def attention(self, context: Context, name: str, norm: RmsNorm, **options: Any) -> Attention:
        """An `Attention` of these sizes. `options` are its other arguments."""
        settings: dict[str, Any] = {
            "hidden_size": self.hidden_size,
            "heads": self.num_attention_heads,
            "kv_heads": self.num_key_value_heads or self.num_attention_heads,
            "head_size": self.head_size,
            "qkv_bias": self.attention_bias,
            "output_bias": self.attention_bias,
        }
        return Attention(context, name, norm=norm, **settings | options)

    def mlp(self, context: Context, name: str, norm: RmsNorm, **options: Any) -> GatedMlp:
        """A `GatedMlp` of these sizes. `options` are its other arguments."""
        settings: dict[str, Any] = {
            "hidden_size": self.hidden_size,
            "inner_size": self.intermediate_size,
            "bias": self.mlp_bias,
        }
        return GatedMlp(context, name, norm=norm, **settings | options)

    def check_per_layer(self, key: str) -> None:
        """Refuses a list with an entry for each layer, such as layer_types, if it is given and too short."""
        if 0 < len(getattr(self, key)) < self.num_hidden_layers:
            raise EngineError(f"config.json: {key} must have {self.num_hidden_layers} entries. Correct it.")


@dataclass(frozen=True)
class DecoderNames:
    """What a checkpoint calls the parts of the frame. The norms of a block are under the block's name."""

    embedding: str = "model.embed_tokens"
    blocks: str = "model.layers"
    attention_norm: str = "input_layernorm"
    feed_forward_norm: str = "post_attention_layernorm"
    final_norm: str = "model.norm"
    head: str = "lm_head"
    attention_post_norm: str | None = None
    feed_forward_post_norm: str | None = None
    """Set these two if a sublayer's update is normalised before it is added to the residual, as in Gemma."""


def _locate(context: Context, names: DecoderNames, prefix: str) -> DecoderNames:
    """The frame's full names: after `prefix`, unless the checkpoint has them in another of the usual places."""
    trunk = (prefix + names.embedding, prefix + names.blocks, prefix + names.final_norm)
    own = max((each for each in _TRUNKS if all(name.startswith(each) for name in trunk)), key=len)
    embedding, blocks, final_norm = (name.removeprefix(own) for name in trunk)
    found = next((each for each in (own, *_TRUNKS) if context.holds(f"{each}{final_norm}.weight")), own)
    if found != own:
        prefix = "language_model." if found == "language_model.model." else ""
    return replace(
        names,
        embedding=found + embedding,
        blocks=found + blocks,
        final_norm=found + final_norm,
        head=prefix + names.head,
    )


class PredictorNames(NamedTuple):
    """The full names of the parts of a checkpoint's multi-token-prediction layer."""

    block: str
    projection: str
    token_norm: str
    state_norm: str
    final_norm: str


class Decoder(Model):
    """A pre-norm decoder, with pipeline stages, profiler markers and an optional multi-token-prediction layer.

    `attention` and `feed_forward` make a block's sublayers from its index, its name in the checkpoint and the norm
    before each. The predictor's block has the index after the last. `prefix` goes before all of `names`,
    unless the checkpoint has the text model in another usual place. `norm_offset` is added to every norm's weight.
    `stage_starts` are the blocks at which a pipeline stage may begin, if not all.
    """

    def __init__(
        self,
        context: Context,
        config: DecoderConfig,
        attention: MakeSublayer,
        feed_forward: MakeSublayer,
        *,
        max_length: int,
        names: DecoderNames = DecoderNames(),
        prefix: str = "",
        norm_offset: float = 0,
        embedding_scale: float = 1,
        logits_scale: float = 1,
        logits_cap: float | None = None,
        skipped: tuple[str, ...] = (),
        predictor: PredictorNames | None = None,
        stage_starts: Sequence[int] | None = None,
    ) -> None:
        def norm(name: str) -> RmsNorm:
            return RmsNorm(name, config.rms_norm_eps, norm_offset)

        def make_block(index: int, block: str) -> tuple[Sublayer, Sublayer]:
            first = attention(index, block, norm(f"{block}.{names.attention_norm}"))
            second = feed_forward(index, block, norm(f"{block}.{names.feed_forward_norm}"))
            for sublayer, post_norm in ((first, names.attention_post_norm), (second, names.feed_forward_post_norm)):
                if not isinstance(sublayer, Sublayer) or not hasattr(sublayer, "reduce"):
                    raise TypeError(f"{block} was given {sublayer!r}, which is not a Sublayer with a `reduce`")
                self.captures_prefill &= sublayer.captures_prefill
                if post_norm:
                    sublayer.reduce.set_post_norm(norm(f"{block}.{post_norm}"))
            return first, second

        names = _locate(context, names, prefix)
        self.max_length = max_length
        self.num_blocks = config.num_hidden_layers
        self._kept: dict[int, list[Tensor]] = {}
        """Where to copy the residual, by the number of sublayers that have run."""
        self.skipped = ("*.rotary_emb.inv_freq", *skipped)
        self.captures_prefill = True
        self.embedding = Embedding(
            context,
            names.embedding,
            vocab_size=config.vocab_size,
            hidden_size=config.hidden_size,
            scale=embedding_scale,
        )
        self._sublayers: list[tuple[str, Sublayer]] = []
        """Each with its name in profiles."""
        for index in context.parallel.blocks(config.num_hidden_layers, stage_starts):
            first, second = make_block(index, f"{names.blocks}.{index}")
            self._sublayers += [(f"layers.{index}.attention", first), (f"layers.{index}.feed_forward", second)]
        for (_, earlier), (_, later) in pairwise(self._sublayers):
            if not earlier.reduce.folded and (released := later.release_norm()):
                earlier.reduce.set_next_norm(released)
        self.head = Head(
            context,
            names.head,
            self.embedding,
            norm=norm(names.final_norm),
            tied=config.tie_word_embeddings,
            scale=logits_scale,
            cap=logits_cap,
        )
        if predictor and context.wants_predictor:
            context.drafting = True
            first, second = make_block(config.num_hidden_layers, predictor.block)
            self.predictor = Predictor(
                context,
                predictor.projection,
                self.embedding,
                self.head,
                token_norm=norm(predictor.token_norm),
                state_norm=norm(predictor.state_norm),
                final_norm=norm(predictor.final_norm),
                mixer=first,
                feed_forward=second,
            )

    def keep_hidden_states(self, layers: Sequence[int], out: Tensor) -> None:
        """Has every run copy the residual after so many blocks into `out`, [tokens, len(layers) × hidden_size].

        It needs all blocks on one pipeline stage.
        """
        self._kept = {}
        for blocks, columns in zip(layers, out.chunk(len(layers), dim=1), strict=True):
            self._kept.setdefault(2 * blocks, []).append(columns)

    def __call__(self, residual: Tensor, batch: Batch) -> None:
        _run(self._sublayers, residual, residual, batch, self._kept)

    def run_for_tokens(self, stream: Tensor, batch: Batch, wanted: Tensor) -> Tensor:
        """Runs the last feed-forward network only on the rows that are wanted, and lets the last attention do so."""
        if self._kept:
            return super().run_for_tokens(stream, batch, wanted)
        hidden_states = _run(self._sublayers[:-2], stream, stream, batch, {})
        if type(self._sublayers[-2][1]) is Attention:  # another class may go on to mix the tokens' results
            batch = replace(batch, read_tokens=wanted.to(torch.int32))
        hidden_states = _run(self._sublayers[-2:-1], hidden_states, stream, batch, {})
        residual = stream.index_select(0, wanted)
        if len(residual):
            hidden_states = residual if hidden_states is stream else hidden_states.index_select(0, wanted)
            _run(self._sublayers[-1:], hidden_states, residual, None, {})
        return residual


def _run(
    sublayers: Sequence[tuple[str, Sublayer]],
    hidden_states: Tensor,
    residual: Tensor,
    batch: Batch | None,
    kept: Mapping[int, list[Tensor]],
) -> Tensor:
    """Updates `residual` in place, and returns the input of the sublayer that comes next."""
    profiling = torch.autograd._profiler_enabled()  # type: ignore[attr-defined]
    update = None
    for done, (name, sublayer) in enumerate(sublayers):
        if done in kept:
            _keep(residual, kept[done])
        with torch.profiler.record_function(name) if profiling else _NO_MARKER:
            if sublayer.reduce.folded:
                sublayer.add_update(hidden_states, batch, residual)
                hidden_states = residual
                continue
            if update is None:
                update = torch.zeros_like(residual)  # once: each reduce leaves it zeroed
            sublayer.add_update(hidden_states, batch, update)
            hidden_states = sublayer.reduce(update, residual)
    _keep(residual, kept.get(len(sublayers), ()))
    return hidden_states


def _keep(residual: Tensor, buffers: Sequence[Tensor]) -> None:
    for buffer in buffers:
        buffer[: len(residual)].copy_(residual)
