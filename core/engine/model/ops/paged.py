"""What the operations on a paged KV cache share: their phases, and a comparison on caches that hold NaN."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine.model.ops import batches
from engine.model.ops.common import count_copies, run_all
from engine.model.ops.context_parallel import Mirror, run_ranks, shard_of
from engine.model.reference.attention import TokenMajor
from engine.spec.batch import Batch, Span
from engine.spec.cache import CacheSpec, slots_of
from engine.spec.context_parallel import ContextParallelGroup
from engine.spec.examples import FP8_ERROR, MismatchError, Random, require_close
from engine.spec.kernel import Phase, S
from engine.spec.op import Op

Call = Callable[[Tensor, Batch], Tensor]
Rows = Sequence[tuple[int, int]]

_NAN_BYTES = {torch.float8_e4m3fn: 0x7F, torch.float8_e4m3fnuz: 0x80}
_FP8_STEP = 0.13
_ERROR_PER_KEY = 2**-26  # of a long sum in fp32, which matrix instructions may truncate at every step
_DECODES = [(0, 1), (16, 1), (290, 1)]
_INT32_END = 2**31
_FAR_SHARE = 8  # of a GPU's memory; no layer of a real model has a larger cache


class PagedOp(Op[S]):
    """An attention whose spec has `cache`, `dtype` and `drafts`. A subclass only binds its weights and inputs."""

    hook = "engine_attention"
    long_context = 20_000  # enough for the most splits that a row can have

    @abstractmethod
    def bind(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        """Makes weights and so many tokens of input. Returns a function that runs `kernel` on a cache and a batch."""

    def bind_for_comparison(self, kernel: Any, tokens: int, positions: int, random: Random) -> Call:
        """As `bind`. Override it if results cannot be compared as they are, such as indices that rounding can swap."""
        return self.bind(kernel, tokens, positions, random)

    def cache(self, spec: Any) -> CacheSpec:
        cache: CacheSpec = spec.cache
        return cache

    def phases(self, spec: Any) -> tuple[Phase, ...]:
        return ("decode", "prefill", "verify") if spec.drafts else ("decode", "prefill")

    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        batch = _timed_batch(kernel.spec, tokens, random.device)
        call = self.bind(kernel, len(batch.positions), batch.spans[0].position + tokens, random)
        return partial(call, kernel.layout.allocate(batch.block_table.numel(), random.device).fill_(1), batch)

    def timed_calls(self, kernel: Any, tokens: int, random: Random) -> list[Callable[[], object]]:
        blocks = _timed_batch(kernel.spec, tokens, random.device).block_table.numel()
        return [self.example(kernel, tokens, random) for _ in range(count_copies(blocks * kernel.layout.page_bytes))]

    def compare(self, kernel: Any, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        window = getattr(kernel.spec, "window", None)
        # With a window, one row of each kind starts some blocks past it.
        far = [window + 3 * kernel.spec.cache.page_size + 5] if window else []
        on = partial(self.compare_rows, kernel, device=device)
        if "verify" in phases:
            whole = 1 + kernel.spec.drafts
            on([(290, whole), *((cached, whole) for cached in far), (15, 2), (1, 1)], verifying=True)
        elif "prefill" in phases:
            decodes = _DECODES[:2] if "decode" in phases else []
            rows = [*decodes, (0, tokens), (141, 37), *((cached, 19) for cached in far)]
            captured = [partial(on, rows, captured=True)] if decodes and kernel.captures_prefill else []
            run_all([partial(on, rows), *captured])
        else:
            on([*_DECODES, *((cached, 1) for cached in far)], padding=1)

    def compare_at_scale(self, kernel: Any, phases: Sequence[Phase], context: int, device: torch.device) -> None:
        """One long row, whose blocks lie beyond 2 GiB. On a large GPU they also lie beyond 2³¹ elements."""
        spec = kernel.spec
        memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
        offset = min(max(memory // _FAR_SHARE, _INT32_END), _INT32_END * spec.cache.dtype.itemsize)
        most_blocks = (_INT32_END - context) // spec.cache.page_size - _dcp_size(spec)  # slots are int32
        first_block = min(-(-offset // kernel.layout.page_bytes), most_blocks)
        new = {"decode": 1, "prefill": 37, "verify": 1 + spec.drafts}[phases[0]]
        if context <= new:
            return
        on = partial(self.compare_rows, kernel, [(context - new, new)], device, first_block=first_block)
        try:
            on(verifying=phases[0] == "verify")
            if phases[0] == "decode":
                on(padding=7)  # a kernel may merge the splits of a few rows in another way
        except MismatchError as error:
            raise MismatchError(f"at a context of {context}, in blocks beyond 2 GiB, {error}") from None

    def compare_rows(
        self,
        kernel: Any,
        rows: Rows,
        device: torch.device,
        padding: int = 0,
        *,
        verifying: bool = False,
        captured: bool = False,
        first_block: int = 0,
    ) -> None:
        """Compares the result and the cache with the reference's. `rows` gives each one's cached and new tokens.

        The kernel's cache has `first_block` unused blocks before theirs. With a `dcp_size`, the kernel runs as
        each rank of the group, on shards that lie one after another in that cache. The reference has the whole context.
        """
        spec, cache_spec = kernel.spec, kernel.spec.cache
        ranks = _dcp_size(spec)
        page_size = ranks * cache_spec.page_size
        spans = [Span(len(rows) - 1 - row, cached, new) for row, (cached, new) in enumerate(rows)]
        if verifying:
            batch = batches.make_verifying(spans, spec.drafts, [0] * len(spans), page_size, device)
        else:
            batch = batches.make_batch(spans, page_size, device, padding)
        given = batches.make_captured(spans, page_size, device) if captured else batch
        old = torch.cat([_cached_slots(batch, span, page_size, getattr(spec, "window", None)) for span in spans])
        written = torch.cat([old, batch.slot_mapping[batch.slot_mapping >= 0].long()])
        every = torch.arange(batch.block_table.numel() * page_size, device=device)
        others = every[~torch.isin(every, written)]

        def run(attention: Any, own: Batch, skipped: int = 0) -> tuple[Tensor, Tensor, bool]:
            random, layout, shards = Random(device), attention.layout, _dcp_size(attention.spec)
            blocks = batch.block_table.numel()
            cache = layout.allocate(skipped + shards * blocks, device)
            if not isinstance(cache, Tensor):
                raise MismatchError(f"its layout's `allocate` returned {type(cache).__name__}, not one tensor")
            if not skipped:  # a large cache is not filled, since host memory that is never touched costs nothing
                cache.fill_(torch.nan if cache.is_floating_point() else _NAN_BYTES.get(cache_spec.dtype, -1))

            def locate(slots: Tensor) -> Tensor:
                located: Tensor = (skipped + slots % shards * blocks) * layout.spec.page_size + slots // shards
                return located

            layout.write(cache, locate(old), random(len(old), cache_spec.vectors, cache_spec.size).to(cache_spec.dtype))
            before = layout.read(cache, locate(others)).float()
            inputs_state = random.generator.get_state()

            def run_rank(group: ContextParallelGroup | None) -> Tensor:
                random.generator.set_state(inputs_state)
                call = self.bind_for_comparison(attention, len(given.positions), max(map(sum, rows)), random)
                if group and shards > 1:
                    part, first = shard_of(own, group), skipped + group.rank * blocks
                else:
                    part, first = replace(own, dcp_group=group), skipped
                part = batches.with_blocks_moved(part, first, layout.spec.page_size)
                return batches.without_padding(call(cache, part), part)

            if shards > 1:
                result = torch.cat(run_ranks(shards, run_rank, device))
            elif ranks > 1:
                result = torch.cat([run_rank(Mirror(rank, ranks)) for rank in range(ranks)])
            else:
                result = run_rank(None)
            kept = torch.allclose(layout.read(cache, locate(others)).float(), before, rtol=0, atol=0, equal_nan=True)
            return result, layout.read(cache, locate(written)).float(), kept

        whole = spec
        if ranks > 1:
            whole_cache = msgspec.structs.replace(cache_spec, page_size=page_size)
            whole = msgspec.structs.replace(spec, cache=whole_cache, dcp_size=1)
        expected, expected_cache, _ = run(self.reference(whole, TokenMajor(whole.cache)), batch)
        got, got_cache, kept = run(kernel, given, first_block)
        lossy = kernel.layout.tolerance
        summing = max(map(sum, rows)) * _ERROR_PER_KEY
        allowed = max(FP8_ERROR * cache_spec.quantized, kernel.tolerance, lossy, summing)
        require_close("result", got, expected, spec.dtype, allowed)
        require_close("cache", got_cache, expected_cache, spec.dtype, max(_FP8_STEP * cache_spec.quantized, lossy))
        if not kept:
            raise MismatchError("it wrote to cache slots that are not the batch's")


def _dcp_size(spec: Any) -> int:
    return getattr(spec, "dcp_size", 1)


def _timed_batch(spec: Any, tokens: int, device: torch.device) -> Batch:
    """With a `dcp_size`, the first rank's batch, whose shard is as long as a context is without."""
    ranks = _dcp_size(spec)
    batch = batches.make_timed(tokens, ranks * spec.cache.page_size, device, ranks * batches.TIMED_CONTEXT)
    return shard_of(batch, Mirror(0, ranks)) if ranks > 1 else batch


def _cached_slots(batch: Batch, span: Span, page_size: int, window: int | None) -> Tensor:
    """The slots of the tokens that a row already has. Blocks behind its window are left out, as they are freed."""
    first = max(span.position + 1 - window, 0) // page_size * page_size if window else 0
    return slots_of(batch.block_table[span.req_index], span.position, page_size)[first:]
