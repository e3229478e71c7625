"""The layers of sparse attention: indexers, and the GQA and MLA that attend to what an indexer lists."""

from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from engine import EngineError
from engine.layers import (
    Attention,
    Batch,
    CachedLayer,
    Context,
    LatentAttention,
    Linear,
    Projection,
    Reader,
    RmsNorm,
    Rope,
    Stored,
)
from engine.plugin import Norm, PagedAttentionKernel
from engine_ops.sparse import IndexerSpec, IndexerWeights, Selection, SparseAttentionSpec, SparseLatentSpec

_LAYER_NORM = Norm(1e-6)  # the publishers' code fixes it, whatever rms_norm_eps says


def _check(selection: Selection, rope: Rope | None) -> None:
    if selection.top_k < 1:
        raise EngineError(f"config.json: the indexer's budget is under its {selection.span} tokens a block. Raise it.")
    if rope and rope.size > selection.size:
        raise EngineError(f"config.json: RoPE on {rope.size} does not fit index heads of {selection.size}. Correct it.")


class _Indexer(CachedLayer):
    """An indexer's operation and its cache of keys. A subclass has the projections."""

    spec: IndexerSpec

    def __init__(self, context: Context, spec: IndexerSpec, rope: Rope | None, plain: Sequence[Stored]) -> None:
        _check(spec.selection, rope)
        self._rope = rope
        self.step_inputs = rope.step_inputs if rope else ()
        super().__init__(context, spec, plain)

    def _load(self, reader: Reader, kernel: Any, norms: list[Tensor], gate_bias: Tensor | None = None) -> None:
        if self._rope:
            cos_sin = self._rope.table(reader.positions, reader.device)
        else:
            cos_sin = torch.empty(reader.positions, 0, device=reader.device)
        self.kernel = kernel
        self._weights = IndexerWeights(cos_sin, torch.stack(norms), gate_bias)

    def _select(self, queries: Tensor, projected: Tensor, batch: Batch) -> Tensor:
        lists: Tensor = self.kernel(queries, projected, self._weights, self.cache, batch)
        return lists


class LatentIndexer(_Indexer):
    """DeepSeek's indexer, whose queries come from MLA's query latent. Every rank runs all of it.

    `budget` counts tokens. With a `pool`, it is GLM's, which gates so many keys into one.
    """

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        query_norm: RmsNorm,
        hidden_size: int,
        query_rank: int,
        heads: int,
        size: int,
        budget: int,
        rope: Rope | None = None,
        interleaved: bool = False,
        pool: int | None = None,
    ) -> None:
        queries = Stored(f"{name}.wq_b.weight", (heads * size, query_rank))
        self._q_proj = Linear(context, [queries], norm=query_norm, reads_residual=False)
        weights = [Stored(f"{name}.wk.weight", (size, hidden_size))]
        self._gate_bias = None
        if pool:
            weights.append(Stored(f"{name}.index_kpool_compress_gate", (size, hidden_size)))
            self._gate_bias = Stored(f"{name}.index_kpool_compress_ape", (pool, size))
        weights.append(Stored(f"{name}.weights_proj.weight", (heads, hidden_size)))
        self.k_proj = Projection(context, weights, norm, usually_dense=True)
        self._norms = [Stored(f"{name}.k_norm.{part}", (size,)) for part in ("weight", "bias")]
        span = pool or 1
        spec = IndexerSpec(
            selection=Selection(heads=heads, size=size, top_k=budget // span, page_size=context.page_size, pool=span),
            norm=_LAYER_NORM,
            layer_norm=True,
            rotary_size=rope.size if rope else 0,
            dtype=context.dtype,
            interleaved=interleaved,
            weighted=True,
            gated=bool(pool),
            drafts=context.drafts,
        )
        super().__init__(context, spec, rope, [*self._norms, *([self._gate_bias] if self._gate_bias else [])])

    def load(self, reader: Reader, kernel: Any) -> None:
        gate_bias = reader.fetch(self._gate_bias, torch.float32) if self._gate_bias else None
        self._load(reader, kernel, [reader.fetch(part, torch.float32) for part in self._norms], gate_bias)

    def __call__(self, hidden_states: Tensor, query_latent: Tensor, batch: Batch) -> Tensor:
        return self._select(self._q_proj(query_latent), self.k_proj(hidden_states), batch)


class SparseLatentAttention(LatentAttention):
    """MLA over the tokens that an indexer lists. `options` are `LatentAttention`'s.

    `indexer` is either the keywords for a `LatentIndexer` of its own, without those that follow from `options`, or the
    layer before, whose lists it then reuses.
    """

    def __init__(
        self, context: Context, name: str, *, indexer: "dict[str, Any] | SparseLatentAttention", **options: Any
    ) -> None:
        super().__init__(context, name, **options)
        dense = self._mla
        self._hands_on = False
        self._lists: Tensor | None = None
        self._source: LatentIndexer | SparseLatentAttention
        if isinstance(indexer, SparseLatentAttention):
            indexer._hands_on = True
            self._source = indexer
        elif not dense.offset:
            raise EngineError("config.json: an indexer needs q_lora_rank. Add it.")
        else:
            self._source = LatentIndexer(
                context,
                f"{name}.indexer",
                norm=options["norm"],
                query_norm=self._query_norm,
                hidden_size=options["hidden_size"],
                query_rank=dense.offset,
                **indexer,
            )
        self.spec: SparseLatentSpec = SparseLatentSpec(dense=dense, selection=self._source.spec.selection)

    def release_norm(self) -> RmsNorm | None:
        if isinstance(self._source, LatentIndexer):
            self._source.k_proj.release_norm()
        return super().release_norm()

    def _attend(self, hidden_states: Tensor, query_inputs: Tensor, latents: Tensor, batch: Batch) -> Tensor:
        if isinstance(self._source, LatentIndexer):
            lists = self._source(hidden_states, query_inputs, batch)
        else:
            lists = cast(Tensor, self._source._lists)
            self._source._lists = None  # so that only one layer's are alive at a time
        if self._hands_on:
            self._lists = lists
        attended: Tensor = self.kernel(self._q_proj(query_inputs), latents, lists, self._packed, self.cache, batch)
        return attended


class HeadIndexer(_Indexer):
    """An indexer with RMS norms, whose query heads and one key are projected from the hidden states."""

    def __init__(
        self,
        context: Context,
        weights: Sequence[Stored],
        head_norms: tuple[str, str],
        *,
        norm: RmsNorm,
        rope: Rope,
        selection: Selection,
    ) -> None:
        """`weights` give the queries and then the key, and `head_norms` names their norms."""
        self.qk_proj = Projection(context, weights, norm)
        self._norms = [RmsNorm(module, norm.epsilon, norm.offset) for module in reversed(head_norms)]
        spec = IndexerSpec(
            selection=selection,
            norm=norm.spec,
            layer_norm=False,
            rotary_size=rope.size,
            dtype=context.dtype,
            mrope_section=rope.mrope_section,
            drafts=context.drafts,
        )
        super().__init__(context, spec, rope, [each.stored(selection.size) for each in self._norms])

    def load(self, reader: Reader, kernel: Any) -> None:
        self._load(reader, kernel, [norm.read(reader, self.spec.selection.size) for norm in self._norms])

    def __call__(self, hidden_states: Tensor, batch: Batch) -> Tensor:
        projected = self.qk_proj(hidden_states)
        size = self.spec.selection.size
        return self._select(projected[:, :-size], projected[:, -size:], batch)


def pooled_indexer(
    context: Context,
    name: str,
    *,
    norm: RmsNorm,
    hidden_size: int,
    rope: Rope,
    heads: int,
    size: int,
    budget: int,
    pool: int,
) -> HeadIndexer:
    """Qwen's indexer, whose keys are the means of `pool` tokens. `budget` counts tokens. Every rank runs all of it."""
    weight = Stored(f"{name}.index_qk_proj.weight", ((heads + 1) * size, hidden_size))
    selection = Selection(heads=heads, size=size, top_k=budget // pool, page_size=context.page_size, pool=pool)
    head_norms = (f"{name}.q_layernorm", f"{name}.k_layernorm")
    return HeadIndexer(context, [weight], head_norms, norm=norm, rope=rope, selection=selection)


class SparseAttention(Attention):
    """GQA over the tokens that `indexer` lists. `options` are `Attention`'s."""

    def __init__(self, context: Context, name: str, *, indexer: HeadIndexer, **options: Any) -> None:
        super().__init__(context, name, **options)
        self._indexer = indexer
        self._dense = self.spec
        self.spec = SparseAttentionSpec(dense=self._dense, selection=indexer.spec.selection)  # type: ignore[assignment]

    def load(self, reader: Reader, kernel: PagedAttentionKernel) -> None:
        sparse = self.spec
        self.spec = self._dense  # the weights are the dense layer's
        super().load(reader, kernel)
        self.spec = sparse

    def release_norm(self) -> RmsNorm | None:
        self._indexer.qk_proj.release_norm()
        return super().release_norm()

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        batch = cast(Batch, batch).for_group(self.cache_group)
        lists = self._indexer(hidden_states, batch)
        attended = self.kernel(self._qkv_proj(hidden_states), lists, self._weights, self.cache, batch)
        self._o_proj.accumulate(attended, out)
