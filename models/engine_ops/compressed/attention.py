"""Multi-query attention with one softmax over a sliding window, compressed entries and a sink."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Batch, CacheSpec, Kernel, KVLayout, Norm, Spec
from engine_ops.compressed.entries import Entries, EntryCaches, narrowed, rotate_end
from engine_ops.sparse.selection import rows_of

_GATHERED_AT_ONCE = 2**25  # elements


class CompressedAttentionSpec(Spec, frozen=True, kw_only=True):
    """A token has one vector, which is both its key and its value. The paged cache holds a window of them.

    Queries are normalised by head, without a weight. RoPE applies to the end of every head and vector. Since that
    rotates the values too, it is undone on the result.
    """

    heads: int
    groups: int
    """The result is [tokens, groups, heads × size / groups], with any strides. Each group has a GEMM of its own."""
    rotary_size: int
    window: int
    """It counts the token itself."""
    norm: Norm
    offset: int
    """The columns of `projected` before the token's vector."""
    query_width: int
    """The columns of `queries`, of which the heads' come first."""
    dtype: torch.dtype
    cache: CacheSpec
    entries: Entries | None = None
    top_k: int = 0
    """If not 0, a token attends to the entries in its list, which has so many places. Otherwise to all that it sees."""
    drafts: int = 0

    @property
    def size(self) -> int:
        return self.cache.size

    @property
    def token_bytes(self) -> int:
        return 2 * self.heads * self.size * self.dtype.itemsize  # a partial result each for the window and the entries

    def describe(self) -> str:
        text = f"{self.heads} heads of {self.size}, window of {self.window}"
        if self.entries:
            text += f", {f'top {self.top_k}' if self.top_k else 'all'} entries of {self.entries.ratio} tokens"
        return f"{text}, {self.cache.summary}"


@dataclass(frozen=True, slots=True)
class CompressedAttentionWeights:
    """One layer's weights, in fp32."""

    rope: Tensor
    """[positions, rotary_size]: the cosines, then the sines."""
    norm: Tensor
    """[size], for the token's vector."""
    sinks: Tensor
    """[heads]: a score with no value."""


class CompressedAttention(Kernel[CompressedAttentionSpec]):
    """The reference. `lists` come from the compressor, and are read only with a `top_k`."""

    name = "compressed attention"
    capturable = False
    verifies = True

    def __init__(self, spec: CompressedAttentionSpec, layout: KVLayout) -> None:
        super().__init__(spec)
        self.layout = layout

    def pack(self, weights: CompressedAttentionWeights) -> Any:
        return weights

    def __call__(
        self,
        queries: Tensor,
        projected: Tensor,
        lists: Tensor,
        weights: CompressedAttentionWeights,
        caches: EntryCaches | None,
        cache: Tensor,
        batch: Batch,
    ) -> Tensor:
        spec = self.spec
        cos_sin = weights.rope[batch.positions]

        def prepared(x: Tensor, weight: Tensor | None) -> Tensor:
            normed = functional.rms_norm(
                x.unflatten(1, (-1, spec.size)).float(), [spec.size], weight, spec.norm.epsilon
            )
            return rotate_end(normed, cos_sin).to(spec.dtype)

        heads = prepared(queries[:, : spec.heads * spec.size], None).float()
        real = batch.positions >= 0
        vectors = prepared(projected[:, spec.offset :], weights.norm)[real]
        self.layout.write(cache, batch.slot_mapping[real].long(), narrowed(vectors, spec.cache.dtype))
        out = torch.zeros_like(heads)
        entry_rows = rows_of(caches.batch_of(batch) if caches else batch)
        for (row, block_ids, first), (_, entry_block_ids, _) in zip(rows_of(batch), entry_rows, strict=True):
            length = first + row.stop - row.start
            most_entries = spec.top_k or length // spec.entries.ratio if spec.entries else 0
            at_once = max(_GATHERED_AT_ONCE // ((spec.window + most_entries) * max(spec.size, spec.heads)), 1)
            for start in range(row.start, row.stop, at_once):
                run = slice(start, min(start + at_once, row.stop))
                parts = [(self.layout, cache, self._window_slots(block_ids, batch.positions[run]))]
                if spec.entries and caches:
                    own = lists[run, 0] if spec.top_k else _visible(spec.entries, entry_block_ids, batch.positions[run])
                    parts.append((spec.entries.layout, caches.entries, own))
                out[run] = self._attend(heads[run], parts, weights.sinks)
        return rotate_end(out, cos_sin, inverse=True).to(spec.dtype).view(len(out), spec.groups, -1)

    def _window_slots(self, block_ids: Tensor, positions: Tensor) -> Tensor:
        page_size = self.spec.cache.page_size
        window = positions[:, None] - torch.arange(self.spec.window, device=positions.device)
        slots = block_ids[window.clamp(min=0) // page_size].long() * page_size + window % page_size
        return slots.masked_fill(window < 0, -1)

    def _attend(self, heads: Tensor, parts: list[tuple[KVLayout, Tensor, Tensor]], sinks: Tensor) -> Tensor:
        """Each part is a cache, with the slots that each token reads there. They are -1 where it has none."""
        gathered = [layout.read(cache, slots.clamp(min=0).flatten().long()).float() for layout, cache, slots in parts]
        shaped = [each.view(*slots.shape, self.spec.size) for each, (_, _, slots) in zip(gathered, parts, strict=True)]
        unused = torch.cat([slots for _, _, slots in parts], dim=1) < 0
        vectors = torch.cat(shaped, dim=1).masked_fill(unused[..., None], 0)
        scores = (heads @ vectors.mT * self.spec.size**-0.5).masked_fill(unused[:, None], -torch.inf)
        with_sinks = torch.cat([scores, sinks[:, None].expand(len(scores), -1, 1)], dim=2)
        return with_sinks.softmax(2)[..., :-1] @ vectors


def _visible(entries: Entries, block_ids: Tensor, positions: Tensor) -> Tensor:
    """[tokens, entries]: the slots of all that each token sees, and then -1."""
    counts = (positions + 1) // entries.ratio
    slots = entries.slots(block_ids, 0, int(counts.max()))
    return torch.where(torch.arange(len(slots), device=slots.device) < counts[:, None], slots, -1)
