"""What EAGLE-3 and DFlash share: blocks as Llama's, and an embedding and a head that may be the model's."""

from dataclasses import replace
from typing import Annotated, Any, Literal

import msgspec
import torch
from torch import Tensor

from engine import EngineError
from engine.layers import (
    Attention,
    Batch,
    Context,
    DecoderConfig,
    Embedding,
    Head,
    Layer,
    Linear,
    Model,
    Reader,
    RmsNorm,
    Size,
    Stored,
)
from engine_models.drafters.checkpoints import require_vocabulary
from engine_models.vision.layers import AddNorm, NormKind

SLIDING = "sliding_attention"
TRAINING_TENSORS = ("t2d", "verifier_*", "*rotary_emb.inv_freq")

_Positive = Annotated[float, msgspec.Meta(gt=0)]


class DrafterConfig(DecoderConfig, kw_only=True):
    """The keys of a drafter that was trained on a model's hidden states."""

    draft_vocab_size: Size | None = None
    target_hidden_size: Size | None = None
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    sliding_window: int | None = None
    logit_scale: _Positive = 1
    output_multiplier: _Positive = 1
    final_logit_softcapping: Annotated[float, msgspec.Meta(ge=0)] | None = None

    def check_fits(self, model: Model) -> None:
        require_vocabulary(self.vocab_size, model)
        self.check_per_layer("layer_types")
        wanted = self.target_hidden_size or self.hidden_size
        if wanted != model.embedding.hidden_size:
            raise EngineError(
                f"it was trained on hidden states of size {wanted}, and the model's have "
                f"{model.embedding.hidden_size}. Use a drafter that was trained for this model."
            )

    def slides(self, index: int) -> bool:
        return bool(self.layer_types) and self.layer_types[index] == SLIDING

    def window(self, index: int) -> int | None:
        if not self.slides(index):
            return None
        if not self.sliding_window:
            raise EngineError(f"config.json: layer {index} has a sliding window, but no sliding_window. Add it.")
        return self.sliding_window

    def norm(self, name: str) -> RmsNorm:
        return RmsNorm(name, self.rms_norm_eps)

    def norm_layer(self, context: Context, name: str, size: int | None = None, **options: Any) -> AddNorm:
        """An RMS norm that no GEMM takes over. `options` are those of `AddNorm`."""
        return AddNorm(context, name, size or self.hidden_size, NormKind("rms", self.rms_norm_eps), **options)

    def embedding(self, context: Context, model: Model) -> Embedding:
        """The checkpoint's own embedding if it has one, or else the model's."""
        if context.holds("embed_tokens.weight") or self.hidden_size != model.embedding.hidden_size:
            return Embedding(context, "embed_tokens", vocab_size=self.vocab_size, hidden_size=self.hidden_size)
        return model.embedding


def refuse_variants(values: dict[str, Any], **usual: object) -> None:
    """Refuses a config in which one of these keys has another value than the usual one."""
    for key, value in usual.items():
        if values.get(key, value) != value:
            raise EngineError(f"config.json sets {key}, which is not supported. Use a checkpoint that does not.")


def add_attention(attention: Attention, hidden_states: Tensor, residual: Tensor, batch: Batch) -> None:
    """Adds to `residual` the update of an attention whose input is another tensor."""
    if attention.reduce.folded:
        attention.add_update(hidden_states, batch, residual)
        return
    update = torch.zeros_like(residual)
    attention.add_update(hidden_states, batch, update)
    attention.reduce(update, residual)


class Fusion:
    """`fc`, which joins several of the model's hidden states into one. Every rank holds it whole."""

    def __init__(self, context: Context, hidden_size: int, width: int) -> None:
        weight = Stored("fc.weight", (hidden_size, width))
        self._fc = Linear(context, [weight], output_dtype=context.residual_dtype, usually_dense=True)

    def __call__(self, hidden_states: Tensor) -> Tensor:
        dtype = self._fc.spec.dtype
        if hidden_states.dtype != dtype:  # an fp16 model's residual can pass 65,504, and one NaN spoils a whole cache
            largest = torch.finfo(dtype).max
            hidden_states = hidden_states.to(dtype).clamp_(-largest, largest)
        return self._fc(hidden_states)


class DraftHead(Layer):
    """`norm` and the head: the checkpoint's own if it has one, or else the model's.

    Its own may have a smaller vocabulary, whose token i is the model's token i + d2t[i].
    """

    def __init__(self, context: Context, config: DrafterConfig, model: Model) -> None:
        self._vocab_size = config.vocab_size
        self._draft_vocab_size = size = config.draft_vocab_size or config.vocab_size
        is_smaller = size != config.vocab_size
        norm = config.norm("norm")
        is_stored = any(name.startswith("lm_head.") for name in context.quantization.held)
        if is_stored or is_smaller or config.hidden_size != model.embedding.hidden_size:
            # A head takes its shape from an embedding. This one is left out of the plan.
            shape = Embedding(replace(context, layers=[]), "", vocab_size=size, hidden_size=config.hidden_size)
            scale = config.logit_scale * config.output_multiplier
            cap = config.final_logit_softcapping
            self._head = Head(context, "lm_head", shape, norm=norm, tied=False, scale=scale, cap=cap)
        elif model.head.spec.weight_format.kind == "dense":
            self._head = model.head.after(context, norm)
        else:
            raise EngineError("it would share the model's lm_head, which is quantized. Use a model whose head is not.")
        self._d2t = Stored("d2t", (size,), kinds=("I64", "I32"), optional=not is_smaller)
        super().__init__(context, None, [self._d2t])

    def load(self, reader: Reader, kernel: None) -> None:
        self._token_ids = None
        if self._draft_vocab_size == self._vocab_size:
            return
        self._token_ids = torch.arange(self._draft_vocab_size, device=reader.device)
        if not reader.invents:
            self._token_ids += reader.fetch(self._d2t, torch.int64)
            if self._token_ids.min() < 0 or self._token_ids.max() >= self._vocab_size:
                raise EngineError("The drafter's d2t names tokens outside the vocabulary. Download it again.")

    def logits(self, residual: Tensor, out: Tensor) -> None:
        """Fills `out`, [tokens, the model's vocabulary]."""
        if self._token_ids is None:
            self._head.logits(residual, out)
            return
        own = self._head.logits(residual, out.new_empty(len(out), self._draft_vocab_size))
        out.fill_(-torch.inf).index_copy_(1, self._token_ids, own)
