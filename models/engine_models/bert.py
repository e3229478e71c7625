"""BERT and XLM-RoBERTa: post-norm encoders with learnt positions, as embedding models and as cross-encoders."""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine import EngineError
from engine.layers import (
    Architecture,
    Batch,
    Config,
    Context,
    Count,
    Embedding,
    Layer,
    Pooler,
    PoolingModel,
    Reader,
    Size,
    StepInput,
    Stored,
    head_rows,
)
from engine_models.vision.layers import Activated, AddNorm, GeluName, NormKind, RowParallel, SelfAttention, linear
from engine_ops.encoder import EncoderAttentionSpec, EncoderPoolSpec, Sequences


class BertConfig(msgspec.Struct, kw_only=True):
    vocab_size: Size
    hidden_size: Size
    intermediate_size: Size
    num_hidden_layers: Size
    num_attention_heads: Size
    max_position_embeddings: Size = 512
    type_vocab_size: Size = 2
    pad_token_id: Count = 1
    layer_norm_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-12
    hidden_act: GeluName = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"
    is_decoder: bool = False


@dataclass
class _NarrowContext(Context):
    """For layers whose residual is in the model's dtype. It comes straight from a norm, so it cannot outgrow fp16."""

    @property
    def residual_dtype(self) -> torch.dtype:
        return self.dtype


class _TokenTypes(StepInput):
    """1 for the tokens of a pair's second text."""

    name = "token_types"

    def __init__(self) -> None:
        self._starts = np.zeros(1, np.int64)
        """By `req_index`. The last entry stands for those that have had no request."""

    def admit_pair(self, req_index: int, second_segment: int) -> None:
        if req_index + 1 >= len(self._starts):
            self._starts = np.pad(self._starts, (0, req_index + 2))
        self._starts[req_index] = second_segment

    def values(self, req_indices: NDArray[np.int64], positions: NDArray[np.int64]) -> NDArray[np.bool_]:
        starts = self._starts.take(req_indices, mode="clip")
        types: NDArray[np.bool_] = (starts > 0) & (positions >= starts)
        return types


class _Positions(Layer):
    """The position embedding plus the token type's, from one table of their sums.

    With `pad`, as in RoBERTa, positions start after that token's id. A pad token has that position, and is not counted.
    """

    def __init__(self, context: Context, name: str, bert: BertConfig, *, pad: int | None, pairs: bool) -> None:
        self._dtype = context.dtype
        self._pad = pad
        self._count = bert.max_position_embeddings
        self._types = min(bert.type_vocab_size, 1 + pairs)
        if self._types > 1:
            self.step_inputs = [_TokenTypes()]
        positions = Stored(f"{name}.position_embeddings.weight", (self._count, bert.hidden_size))
        types = Stored(f"{name}.token_type_embeddings.weight", (bert.type_vocab_size, bert.hidden_size))
        super().__init__(context, None, [positions, types])

    def load(self, reader: Reader, kernel: None) -> None:
        positions, types = (reader.fetch(part, torch.float32) for part in self.stored)
        self._table = (types[: self._types, None] + positions).flatten(0, 1).to(self._dtype)

    def __call__(self, batch: Batch) -> Tensor:
        rows = batch.positions.clamp(min=0)
        if self._pad is not None and batch.token_ids is not None:
            is_text = batch.token_ids != self._pad
            counts = is_text.cumsum(0)
            firsts = (torch.arange(len(rows), device=rows.device) - rows).clamp_(min=0)  # trial steps begin mid-prompt
            before = (counts - is_text.long()).index_select(0, firsts)
            rows = torch.where(is_text & (batch.positions >= 0), counts - before + self._pad, self._pad)
        if self._types > 1:
            rows = rows.add(batch.inputs[_TokenTypes.name], alpha=self._count)
        return self._table.index_select(0, rows)


class _Block:
    """This rank's heads and MLP columns. Each half ends with the norm of its input plus its update."""

    def __init__(self, context: Context, block: str, bert: BertConfig) -> None:
        hidden, inner = bert.hidden_size, bert.intermediate_size
        head_size = hidden // bert.num_attention_heads

        def add_norm(name: str, after: RowParallel) -> AddNorm:
            norm = NormKind("layer", bert.layer_norm_eps)
            return AddNorm(context, f"{block}.{name}", hidden, norm, after=after, input_dtype=context.dtype)

        heads = context.parallel.share_heads(bert.num_attention_heads, bert.num_attention_heads)
        own = head_rows(heads.own, head_size)
        names = (f"{block}.attention.self.{name}.weight" for name in ("query", "key", "value"))
        self._qkv = linear(context, [Stored(name, (hidden, hidden), own) for name in names], bias=True)
        spec = EncoderAttentionSpec(
            heads=len(heads.own), head_size=head_size, dtype=context.dtype, scale=head_size**-0.5
        )
        self._attention = SelfAttention(context, spec)
        # Only an update that crosses ranks needs to be widened and scaled.
        updating = context if context.parallel.size > 1 else _NarrowContext(**vars(context))
        output = Stored(f"{block}.attention.output.dense.weight", (hidden, hidden), columns=own)
        self._output = RowParallel(updating, output, bias=True, spare=heads.spare)
        self._attention_norm = add_norm("attention.output.LayerNorm", self._output)

        own = context.parallel.share_columns(inner)
        up = Stored(f"{block}.intermediate.dense.weight", (inner, hidden), own)
        self._up = Activated(context, [up], bert.hidden_act, bias=True)
        down = Stored(f"{block}.output.dense.weight", (hidden, inner), columns=own)
        self._down = RowParallel(updating, down, bias=True)
        self._mlp_norm = add_norm("output.LayerNorm", self._down)

    def __call__(self, hidden_states: Tensor, sequences: Sequences) -> Tensor:
        attended = self._attention(self._qkv(hidden_states), sequences, None)
        hidden_states = self._attention_norm(hidden_states, self._output(attended))
        return self._mlp_norm(hidden_states, self._down(self._up(hidden_states)))


class _Pool(Layer):
    def load(self, reader: Reader, kernel: Any) -> None:
        self.kernel = kernel


class _Embedder(Pooler):
    def __init__(self, context: Context, size: int) -> None:
        self.size = size
        super().__init__(context, None, [])

    def load(self, reader: Reader, kernel: None) -> None:
        pass

    def logits(self, hidden_states: Tensor, out: Tensor) -> Tensor:
        return out.copy_(hidden_states)


class _Classifier(Pooler):
    """The logit of a pair: output(tanh(dense(x)))."""

    size = 1

    def __init__(self, context: Context, dense: str, output: str, hidden_size: int) -> None:
        self._dense = linear(context, [Stored(f"{dense}.weight", (hidden_size, hidden_size))], bias=True)
        super().__init__(context, None, [Stored(f"{output}.weight", (1, hidden_size)), Stored(f"{output}.bias", (1,))])

    def load(self, reader: Reader, kernel: None) -> None:
        self._weight, self._bias = (reader.fetch(part, torch.float32) for part in self.stored)

    def logits(self, hidden_states: Tensor, out: Tensor) -> Tensor:
        products = self._dense(hidden_states).float().tanh_() * self._weight
        return torch.add(products.sum(1, keepdim=True), self._bias, out=out)


class Bert(PoolingModel):
    """A step's prompts lie side by side, without padding between them."""

    is_encoder = True
    captures_prefill = True

    def __init__(self, config: Config, context: Context, *, roberta: bool) -> None:
        bert, pooling = config.read(BertConfig), context.pooling
        if not pooling or bert.is_decoder:
            raise EngineError("config.json: is_decoder is not supported for this architecture. Use an encoder.")
        if bert.hidden_size % bert.num_attention_heads:
            raise EngineError("config.json: num_attention_heads must divide hidden_size. Correct it.")
        if pooling.answer_tokens:
            raise EngineError("An encoder cannot score by the logits of tokens. Leave out classifier_from_token.")
        prefix = "roberta." if roberta else "bert."
        if context.holds("embeddings.word_embeddings.weight"):
            prefix = ""
        hidden, embeddings = bert.hidden_size, f"{prefix}embeddings"
        pad = bert.pad_token_id if roberta else None
        self.max_length = bert.max_position_embeddings - (0 if pad is None else pad + 1)
        unused = ("*embeddings.position_ids", "*embeddings.token_type_ids", "*pooler.dense.*", "cls.*", "lm_head.*")
        self.skipped = unused
        narrow = _NarrowContext(**vars(context))
        self.embedding = Embedding(
            narrow, f"{embeddings}.word_embeddings", vocab_size=bert.vocab_size, hidden_size=hidden
        )
        self._positions = _Positions(context, embeddings, bert, pad=pad, pairs=pooling.scores)
        self._first_norm = AddNorm(narrow, f"{embeddings}.LayerNorm", hidden, NormKind("layer", bert.layer_norm_eps))
        self._blocks = [_Block(context, f"{prefix}encoder.layer.{i}", bert) for i in range(bert.num_hidden_layers)]
        self._pool = _Pool(context, EncoderPoolSpec(size=hidden, dtype=context.dtype, mode=pooling.mode), [])
        if not pooling.scores:
            self.head = _Embedder(context, hidden)
        elif roberta:
            self.head = _Classifier(context, "classifier.dense", "classifier.out_proj", hidden)
        else:
            self.head = _Classifier(context, f"{prefix}pooler.dense", "classifier", hidden)

    def __call__(self, residual: Tensor, batch: Batch) -> None:
        sequences = self._sequences(batch)
        hidden_states = self._first_norm(residual.add_(self._positions(batch)))
        for block in self._blocks:
            hidden_states = block(hidden_states, sequences)
        self._pool.kernel(hidden_states, sequences, residual)

    def _sequences(self, batch: Batch) -> Sequences:
        lengths = [span.tokens for span in batch.spans]
        # A graph is replayed with other lengths, so its launches must allow for the longest.
        longest = max(lengths) if batch.counts is None else min(len(batch.positions), self.max_length)
        return Sequences(batch.cu_seqlens_q, tuple(accumulate(lengths, initial=0)), longest)


def _architectures(family: str, *, roberta: bool) -> list[Architecture]:
    build = partial(Bert, roberta=roberta)
    return [
        Architecture(f"{family}Model", build, tasks=("embed",), pooling_mode="cls"),
        Architecture(f"{family}ForMaskedLM", build, tasks=("embed",), pooling_mode="cls"),
        Architecture(f"{family}ForSequenceClassification", build, tasks=("score",), pooling_mode="cls"),
    ]


ARCHITECTURES = [
    *_architectures("Bert", roberta=False),
    *_architectures("XLMRoberta", roberta=True),
    *_architectures("Roberta", roberta=True),
]
