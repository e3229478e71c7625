"""Attention, one request at a time."""

from collections.abc import Iterator

import torch
from torch import Tensor
from torch.nn import functional

from engine.model.reference.context_parallel import attend_sharded
from engine.model.reference.linear import rms_norm
from engine.spec.attention import PagedAttentionKernel, PagedAttentionWeights
from engine.spec.batch import Batch
from engine.spec.cache import KVLayout, slots_of

_QUERIES_AT_ONCE = 512  # bounds the memory of the scores


class TokenMajor(KVLayout):
    """The reference's cache layout: [slots, vectors, size]."""

    name = "token-major"

    def allocate(self, pages: int, device: torch.device) -> Tensor:
        spec = self.spec
        return torch.empty(pages * spec.page_size, spec.vectors, spec.size, dtype=spec.storage_dtype, device=device)

    def write(self, cache: Tensor, slots: Tensor, entries: Tensor) -> None:
        cache.index_copy_(0, slots, entries.view(cache.dtype))

    def read(self, cache: Tensor, slots: Tensor) -> Tensor:
        return cache.index_select(0, slots).view(self.spec.dtype)


def to_stored(entries: Tensor, scales: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The entries as a cache holds them. An FP8 cache has `scales`, each for an equal run of the vectors."""
    if scales is None:
        return entries
    largest = torch.finfo(dtype).max
    return (entries.float() / _by_vector(scales, entries)).clamp(-largest, largest).to(dtype)


def _by_vector(scales: Tensor, entries: Tensor) -> Tensor:
    return scales.repeat_interleave(entries.shape[1] // len(scales))[:, None]


def write_and_read(
    layout: KVLayout,
    cache: Tensor,
    batch: Batch,
    entries: Tensor,
    scales: Tensor | None,
    window: int | None = None,
    last_visible: Tensor | None = None,
) -> Iterator[tuple[slice, Tensor]]:
    """Writes the batch's entries. Yields runs of its tokens, each with the entries that the run attends to."""
    entries = to_stored(entries, scales, layout.spec.dtype)
    if scales is not None:
        scales = _by_vector(scales, entries)
    start = 0
    for req_index, position, tokens in batch.spans:
        oldest = max(position + 1 - window, 0) if window else 0  # blocks behind the window may be another request's
        slots = slots_of(batch.block_table[req_index], position + tokens, layout.spec.page_size)[oldest:]
        layout.write(cache, slots[position - oldest :], entries[start : start + tokens])
        history = layout.read(cache, slots) if scales is None else layout.read(cache, slots).float() * scales
        end = 0
        while (done := end) < tokens:
            end = min(done + _QUERIES_AT_ONCE, tokens)
            while last_visible is not None and tokens > 1 and last_visible[start + end - 1] >= position + end:
                end += 1  # a run's keys end with its last token, so it must not end inside a picture
            first = max(position + done + 1 - window, 0) if window else 0
            yield slice(start + done, start + end), history[first - oldest : position + end - oldest]
        start += 1 + batch.drafts if batch.drafts else tokens


def _visible(count: int, length: int, window: int | None, ahead: Tensor | int, device: torch.device) -> Tensor | None:
    """[count, length]: which keys each of the last `count` tokens sees. None if one token sees them all."""
    if count == 1:
        return None
    keys = torch.arange(length, device=device)
    visible = keys <= (keys[-count:] + ahead)[:, None]
    return visible.triu(length - count - window + 1) if window else visible


def attend(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None = None, ahead: Tensor | int = 0
) -> Tensor:
    """Attention on [tokens, heads, size]. The queries belong to the last of the keys' tokens.

    It is causal, except that each query also sees `ahead` tokens after its own.
    """
    visible = _visible(len(queries), len(keys), window, ahead, keys.device)
    q, k, v = (part.transpose(0, 1)[None].float() for part in (queries, keys, values))
    result = functional.scaled_dot_product_attention(q, k, v, visible, scale=scale, enable_gqa=True)
    return result[0].transpose(0, 1)


def _share_of_keys(
    queries: Tensor, keys: Tensor, sinks: Tensor, scale: float, window: int | None, ahead: Tensor | int
) -> Tensor:
    """[tokens, heads, 1]: how much of each softmax the sinks leave to the keys."""
    keys = keys.float().repeat_interleave(queries.shape[1] // keys.shape[1], dim=1)
    scores = torch.einsum("qhd,khd->hqk", queries.float(), keys) * scale
    if (visible := _visible(len(queries), len(keys), window, ahead, keys.device)) is not None:
        scores = scores.masked_fill(~visible, -torch.inf)
    return torch.sigmoid(scores.logsumexp(-1).T - sinks)[..., None]


def cos_sin_of(table: Tensor, batch: Batch, mrope_section: tuple[int, int, int] | None) -> Tensor:
    """Each token's row of a RoPE table. With M-RoPE, a row is put together from those of three positions."""
    if not mrope_section:
        return table[batch.positions]
    pairs = range(table.shape[1] // 2)
    axes = [pair % 3 if pair < 3 * mrope_section[pair % 3] else 0 for pair in pairs]
    return table.gather(0, batch.inputs["rope_positions"][:, axes * 2].long())


class Attention(PagedAttentionKernel):
    """Grouped-query attention on any layout, through its `read` and `write`."""

    name = "attention"
    priority = 0
    capturable = False
    verifies = True

    def __call__(self, qkv: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch) -> Tensor:
        spec = self.spec
        heads = qkv.view(len(qkv), -1, spec.head_size)
        queries, rotated = heads[:, : spec.heads], heads[:, : spec.heads + spec.kv_heads]
        exact = rotated.float()
        if spec.head_norm and weights.head_norm is not None:
            exact = rms_norm(exact, spec.head_norm, None)
            exact[:, : spec.heads] *= weights.head_norm[0]
            exact[:, spec.heads :] *= weights.head_norm[1]
        cos, sin = cos_sin_of(weights.rope, batch, spec.mrope_section)[:, None].tensor_split(2, dim=-1)
        low, high = exact[..., : spec.rotary_size].tensor_split(2, dim=-1)
        rest = exact[..., spec.rotary_size :]
        rotated.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1))

        entries = heads[:, spec.heads : spec.heads + 2 * spec.kv_heads]
        if spec.value_norm and spec.head_norm:
            entries[:, spec.kv_heads :] = rms_norm(entries[:, spec.kv_heads :], spec.head_norm, None)
        attend_rows = self._attend_sharded if spec.dcp_size > 1 else self._attend_whole
        out = attend_rows(queries, entries, weights, cache, batch)
        if spec.output_gate:
            out *= heads[:, -spec.heads :].float().sigmoid()
        return out.flatten(1)

    def _attend_whole(
        self, queries: Tensor, entries: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec
        out = queries.new_zeros(queries.shape)
        last = batch.inputs["last_visible"] if spec.two_way else None
        for run, history in write_and_read(self.layout, cache, batch, entries, weights.cache_scales, spec.window, last):
            ahead = 0 if last is None else last[run] - batch.positions[run]
            if spec.two_way_drafts and batch.drafts:
                ahead = batch.positions[run][-1] - batch.positions[run]
            keys, values = history.chunk(2, dim=1)
            result = attend(queries[run], keys, values, spec.scale, spec.window, ahead)
            if weights.sinks is not None:
                result = result * _share_of_keys(queries[run], keys, weights.sinks, spec.scale, spec.window, ahead)
            out[run] = result
        return out

    def _attend_sharded(
        self, queries: Tensor, entries: Tensor, weights: PagedAttentionWeights, cache: Tensor, batch: Batch
    ) -> Tensor:
        spec = self.spec
        scales = weights.cache_scales
        stored = to_stored(entries, scales, spec.cache.dtype)
        result, lse = attend_sharded(
            queries, stored, self.layout, cache, batch, cache_scales=scales, scale=spec.scale, value_size=spec.head_size
        )
        if weights.sinks is not None:
            result = result * torch.sigmoid(lse - weights.sinks[:, None])
        return result.to(spec.dtype)
