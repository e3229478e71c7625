"""DeepSeek-V4's attention layer, with its compressor and its indexer."""

from typing import Any, cast

import torch
from torch import Tensor

from engine.layers import (
    Batch,
    CachedLayer,
    CacheGroup,
    Context,
    Linear,
    Projection,
    Reader,
    RmsNorm,
    Rope,
    Stored,
    Sublayer,
    head_rows,
)
from engine.plugin import CacheSpec, KVLayout, Norm
from engine_ops.compressed import (
    CompressedAttentionSpec,
    CompressedAttentionWeights,
    CompressorSpec,
    CompressorWeights,
    Entries,
    EntryCaches,
)
from engine_ops.sparse import Selection


class CompressedAttention(CachedLayer, Sublayer):
    """residual += wo_b(wo_a(attention(norm(residual)))), over a sliding window and over compressed entries.

    An entry stands for `ratio` tokens, and a layer with a ratio of 0 has none. With a `selection`, the runs overlap and
    an indexer picks among the entries. `wo_a` takes each of `groups` groups of heads to `output_rank` columns.
    Ranks divide the heads. Each holds all the caches, and runs the whole compressor and indexer.
    """

    spec: CompressedAttentionSpec
    captures_prefill = True

    def __init__(
        self,
        context: Context,
        name: str,
        *,
        norm: RmsNorm,
        hidden_size: int,
        heads: int,
        head_size: int,
        query_rank: int,
        groups: int,
        output_rank: int,
        window: int,
        rope: Rope,
        ratio: int = 0,
        selection: Selection | None = None,
    ) -> None:
        own, own_groups, spare = context.parallel.share_heads(heads, groups)
        a_weights = [
            Stored(f"{name}.wq_a.weight", (query_rank, hidden_size)),
            Stored(f"{name}.wkv.weight", (head_size, hidden_size)),
        ]
        self._a_proj = Projection(context, a_weights, norm)
        b_weights = [Stored(f"{name}.wq_b.weight", (heads * head_size, query_rank), head_rows(own, head_size))]
        if selection:
            b_weights.append(Stored(f"{name}.indexer.wq_b.weight", (selection.heads * selection.size, query_rank)))
        self._q_proj = Projection(context, b_weights, RmsNorm(f"{name}.q_norm", norm.epsilon), reads_residual=False)
        entries = None
        self._compressor = None
        if ratio:
            entries = Entries(ratio=ratio, size=head_size, page_size=context.page_size, dtype=context.cache_dtype)
            compressing = CompressorSpec(
                entries=entries,
                overlap=selection is not None,
                rotary_size=rope.size,
                norm=Norm(norm.epsilon),
                dtype=context.dtype,
                selection=selection,
                query_offset=len(own) * head_size,
                drafts=context.drafts,
            )
            self._compressor = _Compressor(context, name, compressing, norm, hidden_size, rope)
        self._rope = rope
        self._kv_norm = RmsNorm(f"{name}.kv_norm", norm.epsilon)
        self._sinks = Stored(f"{name}.attn_sink", (heads,), own)
        self.cache_group = CacheGroup("window", window)
        spec = CompressedAttentionSpec(
            heads=len(own),
            groups=len(own_groups),
            rotary_size=rope.size,
            window=window,
            norm=self._kv_norm.spec,
            offset=query_rank,
            query_width=sum(len(weight.ranges[0]) for weight in b_weights),
            dtype=context.dtype,
            cache=CacheSpec(vectors=1, size=head_size, page_size=context.page_size, dtype=context.cache_dtype),
            entries=entries,
            top_k=selection.top_k if selection else 0,
            drafts=context.drafts,
        )
        super().__init__(context, spec, [self._kv_norm.stored(head_size), self._sinks])
        # A rank with only some of a group's heads makes a partial sum, which `wo_b` and the all-reduce complete.
        in_group = heads // groups
        first = own.start % in_group
        columns = head_rows(range(first, first + len(own) // len(own_groups)), head_size)
        shape = (groups * output_rank, in_group * head_size)
        self._o_a_projs = [
            Linear(context, [Stored(f"{name}.wo_a.weight", shape, head_rows(range(g, g + 1), output_rank), columns)])
            for g in own_groups
        ]
        output = Stored(f"{name}.wo_b.weight", (hidden_size, shape[0]), columns=head_rows(own_groups, output_rank))
        self._o_b_proj = Linear(context, [output], residual=True, spare=spare)
        self.reduce = self._o_b_proj.reduce

    def load(self, reader: Reader, kernel: Any) -> None:
        weights = CompressedAttentionWeights(
            self._rope.table(reader.positions, reader.device),
            self._kv_norm.read(reader, self.spec.size),
            reader.fetch(self._sinks, torch.float32),
        )
        self.kernel = kernel
        self._packed = kernel.pack(weights)

    def release_norm(self) -> RmsNorm | None:
        if self._compressor:
            self._compressor.projection.release_norm()
        return self._a_proj.release_norm()

    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        batch = cast(Batch, batch)
        projected = self._a_proj(hidden_states)
        queries = self._q_proj(projected[:, : self.spec.offset].contiguous())
        caches = None
        if self._compressor:
            lists, caches = self._compressor(hidden_states, queries, batch)
        else:
            lists = batch.positions.new_empty(len(queries), 1, 0)
        own = batch.for_group(self.cache_group)
        attended = self.kernel(queries, projected, lists, self._packed, caches, self.cache, own)
        self._o_b_proj.accumulate(self._project_groups(attended), out)

    def _project_groups(self, attended: Tensor) -> Tensor:
        tokens, groups, _ = attended.shape
        reduced = attended.new_empty(groups, tokens, self._o_a_projs[0].spec.out_features)
        for index, projection in enumerate(self._o_a_projs):
            projection(attended[:, index].contiguous(), reduced[index])
        return reduced.transpose(0, 1).reshape(tokens, -1)  # no copy for one token, or for one group


class _Compressor(CachedLayer):
    """The compressor of one layer, and its indexer's. Its own cache is the window of rows that are yet to be pooled."""

    spec: CompressorSpec

    def __init__(
        self, context: Context, name: str, spec: CompressorSpec, norm: RmsNorm, hidden_size: int, rope: Rope
    ) -> None:
        weights = []
        self._biases = []
        self._norms = []
        for module, pool in zip((f"{name}.compressor", f"{name}.indexer.compressor"), spec.pools, strict=False):
            width = (1 + spec.overlap) * pool.size
            weights += [Stored(f"{module}.{part}.weight", (width, hidden_size)) for part in ("wkv", "wgate")]
            self._biases.append(Stored(f"{module}.ape", (pool.ratio, width)))
            self._norms.append(Stored(f"{module}.norm.weight", (pool.size,)))
        if spec.selection:
            weights.append(Stored(f"{name}.indexer.weights_proj.weight", (spec.selection.heads, hidden_size)))
        self.projection = Projection(context, weights, norm, usually_dense=True)
        self._rope = rope
        self.cache_group = CacheGroup("window", spec.window)
        super().__init__(context, spec, [*self._biases, *self._norms])
        self._pools = [_Pool(context, spec, pool) for pool in spec.pools]

    def load(self, reader: Reader, kernel: Any) -> None:
        weights = CompressorWeights(
            self._rope.table(reader.positions, reader.device),
            tuple(reader.fetch(bias, torch.float32) for bias in self._biases),
            tuple(reader.fetch(norm, torch.float32) for norm in self._norms),
        )
        self.kernel = kernel
        self._packed = kernel.pack(weights)

    def __call__(self, hidden_states: Tensor, queries: Tensor, batch: Batch) -> tuple[Tensor, EntryCaches]:
        """Returns each token's list of entries, and the caches that hold them."""
        block_table = batch.for_group(self.spec.entries.group).block_table
        caches = EntryCaches(block_table, *(pool.cache for pool in self._pools))
        own = batch.for_group(self.cache_group)
        return self.kernel(self.projection(hidden_states), queries, self._packed, caches, self.cache, own), caches


class _Pool(CachedLayer):
    """Holds one of a compressor's caches of entries, since a layer has only one cache group."""

    def __init__(self, context: Context, spec: CompressorSpec, entries: Entries) -> None:
        self.cache_group = entries.group
        self._layout = entries.layout
        super().__init__(context, spec, [])

    def cache_layout(self, kernel: Any) -> KVLayout:
        return self._layout

    def load(self, reader: Reader, kernel: Any) -> None:
        self.kernel = kernel
