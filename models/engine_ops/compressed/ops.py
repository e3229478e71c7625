"""The two operations, with their example inputs and the kit's cases."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from engine.plugin import Batch, CacheSpec, Case, KVLayout, MismatchError, Norm, PagedOp, Random
from engine_ops.compressed.attention import CompressedAttention, CompressedAttentionSpec, CompressedAttentionWeights
from engine_ops.compressed.compressor import Compressor, CompressorSpec, CompressorWeights, finished_entries
from engine_ops.compressed.entries import Entries, EntryCaches
from engine_ops.sparse.ops import Call, _random_lists, scores_of_lists
from engine_ops.sparse.selection import Selection, rows_of

_NORM = Norm(1e-6)


def _example_caches(pools: Sequence[Entries], random: Random, *, with_new: bool) -> Callable[[Batch], EntryCaches]:
    """A function from a batch to its caches. They are kept, so that a timing leaves them out.

    They hold the entries from before the batch, or also `with_new` ones. The batch's other slots hold NaN. Their block
    table is the batch's in reverse, so that a kernel cannot take one for the other.
    """
    made: list[EntryCaches] = []

    def caches(batch: Batch) -> EntryCaches:
        if made:
            return made[0]
        table = batch.block_table.flip(1).contiguous()
        tensors = []
        for pool in pools:
            cache = pool.layout.allocate(int(table.max()) + 1, random.device)
            own = _own_part(cache, pool, table)
            own.copy_(torch.full(own.shape, torch.nan).to(pool.dtype).view(own.dtype))
            for row, block_ids, position in rows_of(batch):
                length = position + (row.stop - row.start if with_new else 0)
                slots = pool.slots(block_ids.flip(0), 0, length // pool.ratio)
                pool.layout.write(cache, slots, random(len(slots), 1, pool.size).to(pool.dtype))
            tensors.append(cache)
        made.append(EntryCaches(table, *tensors))
        return made[0]

    return caches


def _own_part(cache: Tensor, pool: Entries, block_table: Tensor) -> Tensor:
    """An example's blocks are the last of their cache."""
    return cache[-block_table.numel() * pool.per_block :]


class CompressorOp(PagedOp[CompressorSpec]):
    name = "compressor"
    hook = "engine_kernel"
    spec_type = CompressorSpec
    token_arguments = 2
    long_context = 40_000

    def reference(self, spec: CompressorSpec, layout: KVLayout) -> Compressor:
        return Compressor(spec, layout)

    def bind(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        arguments = self._make_arguments(kernel.spec, tokens, positions, random)
        return lambda cache, batch: _call(kernel, *arguments(batch), cache, batch)

    def bind_for_comparison(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        """A token's result is the entries that it finished, and the scores of its list."""
        spec = kernel.spec
        arguments = self._make_arguments(spec, tokens, positions, random)

        def call(cache: Tensor, batch: Batch) -> Tensor:
            projected, queries, weights, caches = given = arguments(batch)
            pools = list(zip(spec.pools, caches.pools, strict=True))
            before = [_own_part(own, pool, caches.block_table).clone() for pool, own in pools]
            lists = _call(kernel, *given, cache, batch)
            ranges = finished_entries(spec.entries, caches, batch)
            written = [spec.entries.slots(block_ids, first, end) for _, block_ids, first, end in ranges]
            slots = torch.cat([batch.positions[:0].long(), *written])
            finishes = (batch.positions >= 0) & ((batch.positions + 1) % spec.entries.ratio == 0)
            results = [torch.ones(len(lists), 1, device=lists.device)]  # or a row of zeros would have no size
            for (pool, own), old in zip(pools, before, strict=True):
                results.append(torch.zeros(len(lists), pool.size, device=lists.device))
                results[-1][finishes] = pool.layout.read(own, slots)[:, 0].float()
                old[slots - len(own)] = own[slots]
                if not torch.equal(old.view(torch.uint8), own[-len(old) :].view(torch.uint8)):
                    raise MismatchError("it wrote to entries that the batch does not finish")
            if spec.selection:
                inputs = Compressor(spec, kernel.layout).selection_inputs(projected, queries, weights, caches, batch)
                results.append(scores_of_lists(spec.selection, lists, *inputs)[:, 0])
            return torch.cat(results, dim=1)

        return call

    def _make_arguments(self, spec: CompressorSpec, tokens: int, positions: int, random: Random) -> Callable[..., Any]:
        projected = random(tokens, spec.width, dtype=spec.dtype)
        queries = random(tokens, spec.query_width, dtype=spec.dtype)
        weights = CompressorWeights(
            random.rope(positions, spec.rotary_size),
            tuple(random(pool.ratio, (1 + spec.overlap) * pool.size) for pool in spec.pools),
            tuple(random.norm_weight(pool.size) for pool in spec.pools),
        )
        caches = _example_caches(spec.pools, random, with_new=False)
        return lambda batch: (
            projected[: len(batch.positions)],
            queries[: len(batch.positions)],
            weights,
            caches(batch),
        )

    def meta_result(self, spec: CompressorSpec, *arguments: Tensor) -> Tensor:
        width = spec.selection.width if spec.selection else 0
        return arguments[0].new_empty(len(arguments[0]), 1, width, dtype=torch.int32)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        case = functools.partial(CompressorSpec, rotary_size=16, norm=_NORM, dtype=dtype, query_offset=16)
        selection = Selection(heads=3, size=32, top_k=6, page_size=18, pool=4, compressed=True)
        entries = Entries(ratio=4, size=48, page_size=18, dtype=dtype)
        yield Case("compressor, indexer, drafts", case(entries=entries, overlap=True, selection=selection, drafts=2))


def _call(kernel: Any, projected: Tensor, queries: Tensor, weights: Any, *others: Any) -> Tensor:
    result: Tensor = kernel(projected, queries, kernel.pack(weights), *others)
    return result


class CompressedAttentionOp(PagedOp[CompressedAttentionSpec]):
    name = "compressed attention"
    hook = "engine_kernel"
    spec_type = CompressedAttentionSpec
    token_arguments = 3

    def reference(self, spec: CompressedAttentionSpec, layout: KVLayout) -> CompressedAttention:
        return CompressedAttention(spec, layout)

    def bind(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        spec = kernel.spec
        queries = random(tokens, spec.query_width, dtype=spec.dtype)
        projected = random(tokens, spec.offset + spec.size, dtype=spec.dtype)
        rope = random.rope(positions, spec.rotary_size)
        packed = kernel.pack(
            CompressedAttentionWeights(rope, random.norm_weight(spec.size), random(spec.heads, mean=2))
        )
        caches = _example_caches([spec.entries], random, with_new=True) if spec.entries else None
        lists = None
        if spec.top_k:
            sizes = {"top_k": spec.top_k, "page_size": spec.entries.page_size, "pool": spec.entries.ratio}
            lists = _random_lists(Selection(heads=1, size=2, compressed=True, **sizes), tokens, positions, random)

        def call(cache: Tensor, batch: Batch) -> Tensor:
            count = len(batch.positions)
            own = caches(batch) if caches else None
            listed = batch.positions.new_empty(count, 1, 0)
            if lists and own:
                listed = lists(own.batch_of(batch))
            result: Tensor = kernel(queries[:count], projected[:count], listed, packed, own, cache, batch)
            return result

        return call

    def meta_result(self, spec: CompressedAttentionSpec, *arguments: Tensor) -> Tensor:
        by_group = arguments[0].new_empty(spec.groups, len(arguments[0]), spec.heads * spec.size // spec.groups)
        return by_group.transpose(0, 1)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        cache = CacheSpec(vectors=1, size=48, page_size=18, dtype=dtype)
        entries = Entries(ratio=24, size=48, page_size=18, dtype=dtype)
        sizes: dict[str, Any] = {"heads": 4, "groups": 2, "rotary_size": 16, "offset": 16, "query_width": 208}
        spec = CompressedAttentionSpec(**sizes, window=21, norm=_NORM, dtype=dtype, cache=cache, entries=entries)
        yield Case("compressed attention", spec)
