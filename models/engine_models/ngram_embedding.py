"""Qwen3.8-Flash-Next's per-layer embedding (PLE) of hashed n-grams. Its table stays in the host's memory."""

import math
from dataclasses import replace
from itertools import accumulate, count, islice
from typing import Annotated, cast

import msgspec
import torch
from torch import Tensor

from engine import EngineError
from engine.layers import Batch, Config, Context, Count, Linear, Reader, RmsNorm, Size, StatefulLayer, Stored
from engine_ops.ngram.lookup import NgramLookupKernel, NgramLookupSpec, NgramLookupWeights
from engine_ops.ngram.mix import NgramMixKernel, NgramMixSpec, NgramMixWeights
from engine_ops.ngram.table import HostTable

_PIECE_BYTES = 2**26  # read at a time, so that loading holds no second copy of the table


class _Quantized(msgspec.Struct):
    modules_to_convert: list[str] | None = None


class _Keys(msgspec.Struct, kw_only=True):
    hidden_size: Size
    rms_norm_eps: float = 1e-6
    eos_token_id: Count | Annotated[list[Count], msgspec.Meta(min_length=1)]
    ple_embed_dim: Size | None = None
    ple_conv_kernel_size: Size = 4
    ngram_size: Annotated[int, msgspec.Meta(ge=2)] = 3
    heads_per_ngram: Size = 8
    ngram_vocab_size_base: Size = 20_000_000
    make_ngram_vocab_size_divisible_by: Size = 128
    split_ngram_parts: Size = 512
    quantization_config: _Quantized = msgspec.field(default_factory=_Quantized)


def _is_prime(number: int) -> bool:
    return number > 1 and all(number % divisor for divisor in range(2, math.isqrt(number) + 1))


class _HistoryLayer(StatefulLayer):
    def settle(self, batch: Batch) -> None:
        """Its ring already holds the accepted draft tokens."""


class _Lookup(_HistoryLayer):
    """Each rank holds an even share of the table's rows. `index` counts the model's n-gram layers."""

    spec: NgramLookupSpec

    def __init__(self, context: Context, name: str, keys: _Keys, index: int) -> None:
        heads = (keys.ngram_size - 1) * keys.heads_per_ngram
        size = keys.ple_embed_dim or keys.hidden_size
        if size % heads:
            raise EngineError(f"config.json: {heads} n-gram heads do not divide ple_embed_dim. Correct either.")
        table = f"{name}.ngram_embedding"
        if context.holds(f"{name}.layer_multipliers"):
            fp8 = context.holds(f"{table}.weight_scale")
        else:
            fp8 = any("ngram_embedding" in module for module in keys.quantization_config.modules_to_convert or ())
        spec = NgramLookupSpec(
            order=keys.ngram_size,
            heads_per_order=keys.heads_per_ngram,
            head_size=size // heads,
            boundary=keys.eos_token_id[0] if isinstance(keys.eos_token_id, list) else keys.eos_token_id,
            fp8=fp8,
            dtype=context.dtype,
            drafts=context.drafts,
        )
        # Every head of every layer has the next prime as its number of rows.
        primes = filter(_is_prime, count(keys.ngram_vocab_size_base))
        self._sizes = list(islice(primes, index * heads, (index + 1) * heads))
        *self._offsets, rows = accumulate(self._sizes, initial=0)
        rows += -rows % keys.make_ngram_vocab_size_divisible_by
        self._parallel = context.parallel
        self._rows = context.parallel.shares(rows)[context.parallel.rank]
        self._shards = self._find_shards(context, table, spec, rows, keys.split_ngram_parts)
        self._scale = [Stored(f"{table}.weight_scale", (1,), other_shapes=((),))] if fp8 else []
        lengths = {"layer_multipliers": spec.order, "ngram_heads_vocab_sizes": heads, "ngram_heads_offsets": heads}
        self._constants = [Stored(f"{name}.{part}", (length,), kinds=("I64",)) for part, length in lengths.items()]
        super().__init__(context, spec, [*self._shards.values(), *self._scale, *self._constants])
        self.parameters = len(self._rows) * spec.head_size
        self.host_bytes = self.parameters * spec.table_dtype.itemsize
        self.nbytes = 0

    def _find_shards(
        self, context: Context, table: str, spec: NgramLookupSpec, rows: int, parts: int
    ) -> dict[int, Stored]:
        """The stored tensors that hold this rank's rows, by their first row in the whole table."""
        whole = context.holds(f"{table}.weight")
        each = rows if whole else -(-rows // parts)
        shards = {}
        for index, first in enumerate(range(0, rows, each)):
            length = min(each, rows - first)
            if own := range(max(self._rows.start - first, 0), min(self._rows.stop - first, length)):
                name = f"{table}.weight" if whole else f"{table}.shard_{index}.weight"
                shard = Stored(name, (length, spec.head_size), own)
                shards[first] = replace(shard, kinds=("F8_E4M3",)) if spec.fp8 else shard
        return shards

    def load(self, reader: Reader, kernel: NgramLookupKernel) -> None:
        spec = self.spec
        sizes, offsets = (torch.tensor(each, device=reader.device) for each in (self._sizes, self._offsets))
        if reader.invents:
            multipliers = torch.arange(1, 1 + spec.order, device=reader.device) * 2**40 + 1
        else:
            multipliers, *stored = map(reader.fetch, self._constants)
            if not all(map(torch.equal, stored, (sizes, offsets))):
                raise EngineError(
                    f"{self._constants[1].name} or its offsets do not follow from ngram_vocab_size_base. "
                    "Check that config.json belongs to these weights."
                )
        scale = reader.fetch(self._scale[0], torch.float32).view(1) if self._scale else None
        self.kernel = kernel
        self._weights = NgramLookupWeights(self._read_table(reader), multipliers, sizes, offsets, scale)

    def _read_table(self, reader: Reader) -> HostTable:
        spec = self.spec
        table = HostTable(self._rows, spec.head_size, spec.table_dtype, reader.device)
        dtype = spec.dtype if reader.invents else spec.table_dtype
        piece_rows = max(_PIECE_BYTES // (spec.head_size * dtype.itemsize), 1)
        for first, shard in self._shards.items():
            own = shard.ranges[0]
            for start in range(0, len(own), piece_rows):
                piece = own[start : start + piece_rows]
                table.write(first + piece.start, reader.fetch(replace(shard, rows=piece), dtype).to(spec.table_dtype))
        return table

    def __call__(self, batch: Batch) -> Tensor:
        embeddings: Tensor = self.kernel(cast(Tensor, batch.token_ids), self._weights, self.states, batch)
        self._parallel.all_reduce(embeddings)  # exact: all ranks but one add zeros
        return embeddings


class NgramEmbedding(_HistoryLayer):
    """Adds the tokens' n-gram embeddings to the streams. `index` counts the model's n-gram layers."""

    spec: NgramMixSpec

    def __init__(self, context: Context, name: str, config: Config, *, streams: int, index: int) -> None:
        keys = config.read(_Keys)
        self._lookup = _Lookup(context, f"{name}.ple_embedding", keys, index)
        size, width = keys.ple_embed_dim or keys.hidden_size, streams * keys.hidden_size
        weights = [Stored(f"{name}.key_proj.weight", (width, size))]
        weights.append(Stored(f"{name}.value_proj.weight", (keys.hidden_size, size)))
        self._projection = Linear(context, weights)
        self._norms = [RmsNorm(f"{name}.norm_{part}", keys.rms_norm_eps, 1) for part in ("key", "query", "conv")]
        self._convolution = Stored(f"{name}.conv1d.weight", (width, 1, keys.ple_conv_kernel_size))
        spec = NgramMixSpec(
            streams=streams,
            hidden_size=keys.hidden_size,
            taps=keys.ple_conv_kernel_size,
            dilation=keys.ngram_size,
            norm=self._norms[0].spec,
            dtype=context.dtype,
            residual_dtype=context.residual_dtype,
            drafts=context.drafts,
        )
        super().__init__(context, spec, [self._convolution, *(norm.stored(width) for norm in self._norms)])

    def load(self, reader: Reader, kernel: NgramMixKernel) -> None:
        key, query, before_convolution = (norm.read(reader, self.spec.width) for norm in self._norms)
        convolution = reader.fetch(self._convolution, torch.float32)[:, 0].T.contiguous()
        self.kernel = kernel
        self._weights = NgramMixWeights(key * query, before_convolution, convolution)

    def __call__(self, streams: Tensor, batch: Batch) -> None:
        self.kernel(streams, self._projection(self._lookup(batch)), self._weights, self.states, batch)
