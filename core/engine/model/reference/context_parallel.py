"""Attention over a cache that is sharded by decode context parallelism, one request at a time."""

from collections.abc import Iterator
from typing import cast

import torch
from torch import Tensor

from engine.spec.batch import Batch
from engine.spec.cache import KVLayout, slots_of
from engine.spec.context_parallel import ContextParallelGroup

_TOKENS_AT_ONCE = 256  # bounds the memory of the group's queries
_SCORES_AT_ONCE = 2**26
_NO_SCORE = -1e30  # finite, so that a query that sees no key of a shard gives no NaN


def attend_sharded(
    queries: Tensor,
    entries: Tensor,
    layout: KVLayout,
    cache: Tensor,
    batch: Batch,
    *,
    cache_scales: Tensor | None,
    scale: float,
    value_size: int,
) -> tuple[Tensor, Tensor]:
    """Writes this rank's share of the `entries`, and returns its heads' results and their lse, in fp32.

    queries is [tokens, heads, size]. An entry is in the cache's dtype. Its first vector is the key of all heads, and
    its last begins with the value. Each rank attends to its shard with all the group's heads, and the rank that has
    a head then merges the shards' results.
    """
    group = cast(ContextParallelGroup, batch.dcp_group)
    held = batch.slot_mapping >= 0
    own_entries = entries.view(layout.spec.storage_dtype)[held].view(entries.dtype)
    layout.write(cache, batch.slot_mapping[held].long(), own_entries)
    merged = []
    for first in range(0, len(queries), _TOKENS_AT_ONCE):
        own = queries[first : first + _TOKENS_AT_ONCE].float().contiguous()
        gathered = own.new_empty(group.size, *own.shape)
        group.all_gather_into(gathered.flatten(0, 1), own)
        partial = own.new_zeros(*gathered.shape[:-1], value_size + 1)  # the last column is the lse
        for req_index, tokens, positions in _runs(batch, first, len(own)):
            key_positions = torch.arange(positions.stop, device=own.device)[group.rank :: group.size]
            slots = slots_of(batch.block_table[req_index], len(key_positions), layout.spec.page_size)
            history = layout.read(cache, slots).float()
            if cache_scales is not None:
                history = history * cache_scales[:, None]
            hidden = key_positions > torch.arange(positions.start, positions.stop, device=own.device)[:, None, None]
            keys, values = history[:, 0], history[:, -1, :value_size]
            _attend(gathered[:, tokens] * scale, keys, values, hidden, partial[:, tokens])
        received = torch.empty_like(partial)
        group.all_to_all(received, partial)
        results, lse = received.split([value_size, 1], dim=-1)
        merged.append(torch.cat([(results * lse.softmax(0)).sum(0), lse.logsumexp(0)], dim=-1))
    results, lse = torch.cat(merged).split([value_size, 1], dim=-1)
    return results, lse


def _runs(batch: Batch, first: int, count: int) -> Iterator[tuple[int, slice, range]]:
    """The rows with real tokens among `count` from `first` on: the request, those tokens, and their positions."""
    start = -first
    for req_index, position, tokens in batch.spans:
        low, high = max(start, 0), min(start + tokens, count)
        if low < high:
            yield req_index, slice(low, high), range(position + low - start, position + high - start)
        start += 1 + batch.drafts if batch.drafts else tokens


def _attend(queries: Tensor, keys: Tensor, values: Tensor, hidden: Tensor, out: Tensor) -> None:
    """Fills `out` with the results and the lse of scaled queries [ranks, tokens, heads, size]."""
    at_once = max(_SCORES_AT_ONCE // (len(queries) * queries.shape[2] * max(len(keys), 1)), 1)
    for first in range(0, queries.shape[1], at_once):
        tokens = slice(first, first + at_once)
        scores = (queries[:, tokens] @ keys.T).masked_fill(hidden[tokens], -torch.inf)
        lse = scores.logsumexp(-1, keepdim=True).clamp(min=_NO_SCORE)
        out[:, tokens] = torch.cat([(scores - lse).exp() @ values, lse], dim=-1)
