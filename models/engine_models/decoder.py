"""The frame that all the bundled architectures share: an embedding, blocks of two halves, and a head."""

from collections.abc import Callable
from typing import Annotated, Literal, NamedTuple

import msgspec
from torch import Tensor

from engine import EngineError
from engine.layers import Batch, Context, Embedding, GatedMlp, Head, Model, Predictor, RmsNorm

Size = Annotated[int, msgspec.Meta(gt=0)]
Count = Annotated[int, msgspec.Meta(ge=0)]
Mixer = Callable[[Tensor, Batch], None]
FeedForward = Callable[[Tensor], None]


class Shape(msgspec.Struct, kw_only=True):
    """The keys of config.json that every architecture has."""

    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    hidden_act: Literal["silu", "swish"] = "silu"
    rms_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6
    tie_word_embeddings: bool = False
    use_sliding_window: bool = False

    def dense_mlp(self, context: Context, block: str, norm: RmsNorm, *, bias: bool = False) -> GatedMlp:
        sizes = {"hidden_size": self.hidden_size, "inner_size": self.intermediate_size}
        return GatedMlp(context, f"{block}.mlp", norm=norm, **sizes, bias=bias)


class PredictorNames(NamedTuple):
    """Where a checkpoint keeps its multi-token-prediction layer."""

    block: str
    projection: str
    token_norm: str
    state_norm: str
    final_norm: str


class Decoder(Model):
    def __init__(
        self,
        context: Context,
        shape: Shape,
        mixer: Callable[[int, str, RmsNorm], Mixer],
        feed_forward: Callable[[int, str, RmsNorm], FeedForward],
        *,
        max_length: int,
        prefix: str = "",
        norm_offset: float = 0,
        skipped: tuple[str, ...] = (),
        predictor: PredictorNames | None = None,
    ) -> None:
        """`mixer` and `feed_forward` make a block's halves from its number, its name and the norm before each.

        The predictor's block is numbered after the last.
        """
        if shape.use_sliding_window:
            raise EngineError(
                "config.json turns on sliding-window attention, which is not supported. Within the window the "
                """results are the same without it: pass --hf-overrides '{"use_sliding_window": false}' """
                "and a --max-model-len no longer than the window."
            )

        def norm(name: str) -> RmsNorm:
            return RmsNorm(name, shape.rms_norm_eps, norm_offset)

        def halves(index: int, block: str) -> tuple[Mixer, FeedForward]:
            first = mixer(index, block, norm(f"{block}.input_layernorm"))
            return first, feed_forward(index, block, norm(f"{block}.post_attention_layernorm"))

        self.max_length, self.skipped = max_length, ("*.rotary_emb.inv_freq", *skipped)
        sizes = {"vocab_size": shape.vocab_size, "hidden_size": shape.hidden_size}
        self.embedding = Embedding(context, f"{prefix}model.embed_tokens", **sizes)
        own = context.parallel.blocks(shape.num_hidden_layers)
        self._blocks = [halves(index, f"{prefix}model.layers.{index}") for index in own]
        final = norm(f"{prefix}model.norm")
        self.head = Head(context, f"{prefix}lm_head", self.embedding, norm=final, tied=shape.tie_word_embeddings)
        if predictor and context.wants_predictor:
            first, second = halves(shape.num_hidden_layers, predictor.block)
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

    def __call__(self, stream: Tensor, batch: Batch) -> None:
        for mixer, feed_forward in self._blocks:
            mixer(stream, batch)
            feed_forward(stream)

    def run_for_tokens(self, stream: Tensor, batch: Batch, wanted: Tensor) -> Tensor:
        *earlier, (last_mixer, last_feed_forward) = self._blocks
        for mixer, feed_forward in earlier:
            mixer(stream, batch)
            feed_forward(stream)
        last_mixer(stream, batch)
        kept = stream.index_select(0, wanted)
        if len(kept):
            last_feed_forward(kept)
        return kept
