"""The three operations, with their example inputs and the kit's cases."""

import dataclasses
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import (
    Batch,
    CacheSpec,
    Case,
    KVLayout,
    LatentAttentionSpec,
    LatentAttentionWeights,
    Norm,
    PagedAttentionSpec,
    PagedAttentionWeights,
    PagedOp,
    Random,
)
from engine_ops.sparse.attention import SparseAttention, SparseAttentionSpec, SparseLatent, SparseLatentSpec
from engine_ops.sparse.indexer import Indexer, IndexerSpec, IndexerWeights
from engine_ops.sparse.selection import ReadKeys, Selection, scored_runs, select

Call = Callable[[Tensor, Batch], Tensor]

_NORM = Norm(1e-6)
_TOKENS = Selection(heads=24, size=64, top_k=30, page_size=16)
_RUNS = Selection(heads=3, size=48, top_k=6, page_size=18, pool=4)
_BLOCKS = Selection(heads=2, size=32, top_k=3, page_size=16, block=24, local_blocks=1)


def scores_of_lists(
    selection: Selection, lists: Tensor, queries: Tensor, head_weights: Tensor | None, read_keys: ReadKeys, batch: Batch
) -> Tensor:
    """For comparing two results of `select`: the sorted scores of what they list, and NaN for a list that is malformed.

    Rounding may swap two candidates at the cut. That changes the slots, but hardly these.
    """
    result = torch.zeros(lists.shape, device=lists.device)
    for run, scores, slots in scored_runs(selection, queries, head_weights, read_keys, batch):
        if not len(slots):
            result[run] = torch.where(lists[run] == -1, 0, torch.nan)
            continue
        used = lists[run] != -1
        ordered, order = slots.sort()
        places = order[torch.searchsorted(ordered, lists[run].long()).clamp(max=len(slots) - 1)]
        listed = scores.gather(2, places)
        wrong = used & ((slots[places] != lists[run]) | (listed == -torch.inf))
        wrong[..., 1:] |= used[..., 1:] & ~(used[..., :-1] & (places.diff() > 0))
        span = 1 if selection.compressed else selection.span
        in_candidate = torch.arange(lists.shape[2], device=lists.device) % span
        wrong |= used & (places % span != in_candidate)
        follows = (places + 1).clamp(max=len(slots) - 1)  # a candidate is listed as far as the token can see
        goes_on = used & (follows > places) & (in_candidate < span - 1) & (scores.gather(2, follows) != -torch.inf)
        wrong[..., :-1] |= goes_on[..., :-1] & ~(used[..., 1:] & (places.diff() == 1))
        largest = scores.nan_to_num(0, 0, 0).abs().amax(2, keepdim=True).clamp(min=1)
        values = (listed / largest).nan_to_num(2, 2) + 2  # what is always listed has no finite score
        result[run] = values.where(used & (in_candidate == 0), 0).sort().values.masked_fill(wrong, torch.nan)
    real = batch.positions >= 0
    result[~real] = torch.where(lists[~real] == -1, 0, torch.nan)
    return result


def _with_rope_positions(section: object, tokens: int, positions: int, random: Random) -> Callable[[Batch], Batch]:
    """A function that gives a batch M-RoPE's positions, if there is a `section`."""
    if not section:
        return lambda batch: batch
    drawn = (random(tokens, 3).abs() * 1e4).int() % positions
    return lambda batch: dataclasses.replace(batch, inputs={"rope_positions": drawn[: len(batch.positions)]})


class IndexerOp(PagedOp[IndexerSpec]):
    name = "indexer"
    hook = "engine_kernel"
    spec_type = IndexerSpec
    token_arguments = 2
    long_context = 140_000  # the top-k then takes three levels

    def reference(self, spec: IndexerSpec, layout: KVLayout) -> Indexer:
        return Indexer(spec, layout)

    def bind(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        arguments = self._make_arguments(kernel.spec, tokens, positions, random)
        return lambda cache, batch: kernel(*arguments(cache, batch))

    def bind_for_comparison(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        arguments = self._make_arguments(kernel.spec, tokens, positions, random)
        judge = Indexer(kernel.spec, kernel.layout)
        selection = kernel.spec.selection

        def call(cache: Tensor, batch: Batch) -> Tensor:
            queries, projected, weights, _, batch = given = arguments(cache, batch)
            heads, head_weights = judge.make_queries(queries, projected, weights, batch)
            lists = kernel(*given)
            return scores_of_lists(selection, lists, heads, head_weights, partial(judge.read_keys, cache), batch)

        return call

    def _make_arguments(self, spec: IndexerSpec, tokens: int, positions: int, random: Random) -> Callable[..., Any]:
        selection = spec.selection
        queries = random(tokens, selection.heads * selection.size, dtype=spec.dtype)
        projected = random(tokens, spec.width, dtype=spec.dtype)
        weights = IndexerWeights(
            random.rope(positions, spec.rotary_size),
            random.norm_weight(2, selection.size),
            random(selection.pool, selection.size) if spec.gated else None,
        )
        complete = _with_rope_positions(spec.mrope_section, tokens, positions, random)

        def arguments(cache: Tensor, batch: Batch) -> tuple[Any, ...]:
            count = len(batch.positions)
            return queries[:count], projected[:count], weights, cache, complete(batch)

        return arguments

    def meta_result(self, spec: IndexerSpec, *arguments: Tensor) -> Tensor:
        shape = (len(arguments[0]), spec.selection.lists, spec.selection.width)
        return arguments[0].new_empty(shape, dtype=torch.int32)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        def case(name: str, selection: Selection, **fields: Any) -> Case:
            return Case(f"indexer, {name}", IndexerSpec(selection=selection, norm=_NORM, dtype=dtype, **fields))

        yield case("tokens", _TOKENS, layer_norm=True, rotary_size=16, interleaved=True, weighted=True)
        yield case("pooled, M-RoPE, drafts", _RUNS, layer_norm=False, rotary_size=16, mrope_section=(4, 2, 2), drafts=2)
        yield case("blocks", _BLOCKS, layer_norm=False, rotary_size=16)


def _random_lists(selection: Selection, tokens: int, positions: int, random: Random) -> Callable[[Batch], Tensor]:
    """A function from a batch to lists for it. They are kept, so that a timing leaves them out."""
    small = msgspec.structs.replace(selection, heads=selection.lists, size=2)
    queries = random(tokens, small.heads, small.size)
    keys = functional.normalize(random(positions, small.size))
    made: list[Tensor] = []

    def lists(batch: Batch) -> Tensor:
        if not made:
            made.append(select(small, queries[: len(batch.positions)], None, lambda slots: keys[: len(slots)], batch))
        return made[0]

    return lists


class SparseAttentionOp(PagedOp[SparseAttentionSpec]):
    name = "sparse attention"
    hook = "engine_kernel"
    spec_type = SparseAttentionSpec
    token_arguments = 2

    def reference(self, spec: SparseAttentionSpec, layout: KVLayout) -> SparseAttention:
        return SparseAttention(spec, layout)

    def bind(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        spec = kernel.spec.dense
        qkv = random(tokens, spec.width, dtype=spec.dtype)
        scales = torch.tensor([0.6, 1.7], device=random.device) if spec.cache.quantized else None
        head_norm = random.norm_weight(2, spec.head_size) if spec.head_norm else None
        weights = PagedAttentionWeights(random.rope(positions, spec.rotary_size), head_norm, scales)
        lists = _random_lists(kernel.spec.selection, tokens, positions, random)
        complete = _with_rope_positions(spec.mrope_section, tokens, positions, random)
        return lambda cache, batch: kernel(qkv[: len(batch.positions)], lists(batch), weights, cache, complete(batch))

    def meta_result(self, spec: SparseAttentionSpec, *arguments: Tensor) -> Tensor:
        return arguments[0].new_empty(len(arguments[0]), spec.dense.heads * spec.dense.head_size)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        cache = CacheSpec(vectors=4, size=48, page_size=_BLOCKS.page_size, dtype=fp8)
        sizes: dict[str, Any] = {"heads": 6, "kv_heads": 2, "head_size": 48, "rotary_size": 16}
        features: dict[str, Any] = {"head_norm": _NORM, "output_gate": True, "drafts": 2}
        dense = PagedAttentionSpec(**sizes, scale=0.15, dtype=dtype, cache=cache, **features)
        yield Case("sparse attention, FP8 cache, drafts", SparseAttentionSpec(dense=dense, selection=_BLOCKS))


class SparseLatentOp(PagedOp[SparseLatentSpec]):
    name = "sparse attention"
    hook = "engine_kernel"
    spec_type = SparseLatentSpec
    token_arguments = 3

    def reference(self, spec: SparseLatentSpec, layout: KVLayout) -> SparseLatent:
        return SparseLatent(spec, layout)

    def bind(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        spec = kernel.spec.dense
        queries = random(tokens, spec.heads * (spec.plain_size + spec.rotary_size), dtype=spec.dtype)
        projected = random(tokens, spec.offset + spec.cache.size, dtype=spec.dtype)
        shape = (spec.heads * (spec.plain_size + spec.value_size), spec.latent_size)
        kv_b_proj = random(*shape, dtype=spec.dtype, spread=spec.latent_size**-0.5)
        scale = torch.tensor([0.6], device=random.device) if spec.cache.quantized else None
        rope = random.rope(positions, spec.rotary_size)
        packed = kernel.pack(LatentAttentionWeights(rope, random.norm_weight(spec.latent_size), kv_b_proj, scale))
        lists = _random_lists(kernel.spec.selection, tokens, positions, random)

        def call(cache: Tensor, batch: Batch) -> Tensor:
            own = slice(len(batch.positions))
            result: Tensor = kernel(queries[own], projected[own], lists(batch), packed, cache, batch)
            return result

        return call

    def meta_result(self, spec: SparseLatentSpec, *arguments: Tensor) -> Tensor:
        return arguments[0].new_empty(len(arguments[0]), spec.dense.heads * spec.dense.value_size)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        cache = CacheSpec(vectors=1, size=64, page_size=_RUNS.page_size, dtype=dtype)
        sizes: dict[str, Any] = {"heads": 2, "latent_size": 64, "plain_size": 32, "rotary_size": 0, "value_size": 32}
        dense = LatentAttentionSpec(
            **sizes, interleaved=True, scale=0.2, norm=_NORM, offset=32, dtype=dtype, cache=cache, drafts=2
        )
        yield Case("sparse latent attention, no RoPE, drafts", SparseLatentSpec(dense=dense, selection=_RUNS))
