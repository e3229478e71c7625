"""Top-k selection over a paged cache of index keys: its settings, and its definition in PyTorch."""

from collections.abc import Callable, Iterator

import msgspec
import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Batch

ReadKeys = Callable[[Tensor], Tensor]
"""From int64 slots to their index keys, [slots, size]."""

_SCORES_AT_ONCE = 2**26


class Selection(msgspec.Struct, frozen=True, kw_only=True):
    """How a token picks the `top_k` best of its candidates. Of equal scores, the earlier candidate wins.

    A candidate is a finished run of `pool` tokens, with one key, and its score is Σ weight × relu(q·k) over the heads.
    The unfinished run is always picked too. With a `block`, candidates and scores are as that field says.

    The result is [tokens, lists, width] in int32: the slots of the picked tokens by rising position, and then -1.
    """

    heads: int
    size: int
    top_k: int
    page_size: int
    """Tokens in a block of the cache."""
    pool: int = 1
    """The tokens that share a key. It lies in the slot of the last of them."""
    compressed: bool = False
    """The caches have a slot only for each run, at block id × ceil(page_size / pool) + offset // pool, by the run's
    last token. The result lists these slots, and leaves out the unfinished run."""
    block: int = 0
    """If not 0, a candidate is a block of so many keys, finished or not. Each head makes a list of its own, and scores
    a block by its largest q·k."""
    local_blocks: int = 0
    """With a `block`: so many of the newest blocks are always among the `top_k`."""

    @property
    def lists(self) -> int:
        return self.heads if self.block else 1

    @property
    def span(self) -> int:
        """The tokens of a candidate."""
        return self.block or self.pool

    @property
    def width(self) -> int:
        if self.compressed:
            return self.top_k
        return self.top_k * self.span + self.pool - 1

    def count_candidates(self, length: int) -> int:
        """The candidates of the last of `length` tokens."""
        return -(-length // self.block) if self.block else length // self.pool

    def slots(self, block_ids: Tensor, positions: Tensor) -> Tensor:
        """The slots at these positions, given a request's row of the block table."""
        tokens_per_slot = self.pool if self.compressed else 1
        slots_per_page = -(-self.page_size // tokens_per_slot)
        offsets = positions % self.page_size // tokens_per_slot
        return block_ids[positions // self.page_size].long() * slots_per_page + offsets

    def describe(self) -> str:
        unit = f"blocks of {self.span}" if self.span > 1 else "tokens"
        return f"{self.heads} heads of {self.size}, top {self.top_k} {unit}"


def rows_of(batch: Batch) -> Iterator[tuple[slice, Tensor, int]]:
    """Each row's real tokens, its row of the block table, and its first position. It waits for the device."""
    starts = batch.cu_seqlens_q.tolist()
    positions = batch.positions.tolist()
    for req_index, start, end in zip(batch.req_indices.tolist(), starts, starts[1:], strict=False):
        if count := sum(position >= 0 for position in positions[start:end]):
            yield slice(start, start + count), batch.block_table[req_index], positions[start]


def score(selection: Selection, queries: Tensor, head_weights: Tensor | None, keys: Tensor, ends: Tensor) -> Tensor:
    """[tokens, lists, candidates], with -inf for those that a token does not have. `ends` are the positions + 1."""
    products = torch.einsum("thd,kd->thk", queries.float(), keys.float())
    unseen = torch.arange(len(keys), device=keys.device) >= (ends // selection.pool)[:, None, None]
    if not selection.block:
        terms = products.relu() if head_weights is None else products.relu() * head_weights[..., None]
        return terms.sum(1, keepdim=True).masked_fill(unseen, -torch.inf)
    padding = -len(keys) % selection.block
    products = functional.pad(products.masked_fill(unseen, -torch.inf), (0, padding), value=-torch.inf)
    scores: Tensor = products.unflatten(2, (-1, selection.block)).amax(3)
    age = ((ends - 1) // selection.block)[:, None, None] - torch.arange(scores.shape[2], device=keys.device)
    return scores.masked_fill((age >= 0) & (age < selection.local_blocks), torch.inf)


def scored_runs(
    selection: Selection, queries: Tensor, head_weights: Tensor | None, read_keys: ReadKeys, batch: Batch
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Runs of one row's tokens. Each comes with a score for every position that could be listed, and their slots.

    The scores are [tokens, lists, positions]: that of the position's candidate, NaN in the unfinished run of `pool`
    tokens, and -inf where the token cannot see.
    """
    for row, block_ids, first in rows_of(batch):
        length = first + row.stop - row.start
        positions = torch.arange(length, device=queries.device)
        key_positions = positions[selection.pool - 1 :: selection.pool]
        keys = read_keys(selection.slots(block_ids, key_positions))
        listed = key_positions if selection.compressed else positions
        slots = selection.slots(block_ids, listed)
        at_once = max(_SCORES_AT_ONCE // (length * selection.heads), 1)
        for start in range(row.start, row.stop, at_once):
            run = slice(start, min(start + at_once, row.stop))
            ends = batch.positions[run] + 1
            scores = score(selection, queries[run], None if head_weights is None else head_weights[run], keys, ends)
            scores = functional.pad(scores, (0, 1))[..., listed // selection.span]
            ends = ends[:, None, None]
            scores = scores.masked_fill(listed >= ends // selection.pool * selection.pool, torch.nan)
            yield run, scores.masked_fill(listed >= ends, -torch.inf), slots


def select(
    selection: Selection, queries: Tensor, head_weights: Tensor | None, read_keys: ReadKeys, batch: Batch
) -> Tensor:
    """The result that `Selection` describes. queries is [tokens, heads, size], and head_weights [tokens, heads]."""
    out = queries.new_full((len(queries), selection.lists, selection.width), -1, dtype=torch.int32)
    span = 1 if selection.compressed else selection.span
    for run, scores, slots in scored_runs(selection, queries, head_weights, read_keys, batch):
        candidates = scores[..., ::span]
        candidates = candidates.masked_fill(candidates.isnan(), -torch.inf)
        best = candidates.sort(descending=True, stable=True).indices[..., : selection.top_k]
        picked = torch.zeros_like(candidates, dtype=torch.bool).scatter(2, best, True)
        picked = picked.repeat_interleave(span, 2)[..., : len(slots)]
        picked = (picked & (scores > -torch.inf)) | scores.isnan()
        order = picked.sort(descending=True, stable=True).indices[..., : selection.width]
        out[run, :, : order.shape[2]] = slots[order].masked_fill(~picked.gather(2, order), -1).int()
    return out
