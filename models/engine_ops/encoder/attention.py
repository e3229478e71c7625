"""Non-causal attention within each of several sequences, without a cache."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from engine.plugin import Case, Kernel, Norm, Op, Phase, Random, Spec

_MOST_SCORES = 2**22  # that the reference holds at once
_EXAMPLE_TOKENS = 150  # at least: a kernel's loop over the keys must go round, and end in part of a tile


class EncoderAttentionSpec(Spec, frozen=True, kw_only=True):
    """softmax(scale × q · kᵀ) · v, where a token sees every token of its own sequence.

    A call is `(qkv, sequences, rope, head_norm)`, and returns [tokens, heads × head_size]. The rows of tokens that
    follow the last sequence may hold anything.

    - `qkv` is a contiguous [tokens, 3 × heads × head_size]: the queries, the keys, then the values. It may be
      overwritten.
    - `rope` is [tokens, head_size] in fp32: the cosine for each pair of elements, then the sines. None without RoPE.
    - `head_norm` is [2, head_size] in fp32, for queries and keys. None without that norm.
    """

    heads: int
    head_size: int
    dtype: torch.dtype
    scale: float
    rope_stride: int = 0
    """RoPE pairs element i with i + this, in runs of twice as many. 1: neighbours. head_size / 2: halves. 0: none."""
    head_norm: Norm | None = None
    """An RMS norm of each head, before RoPE. Values get it too, without a weight."""

    @property
    def width(self) -> int:
        return self.heads * self.head_size

    @property
    def token_bytes(self) -> int:
        return 3 * self.width * self.dtype.itemsize

    def describe(self) -> str:
        extras = ["RoPE"] * bool(self.rope_stride) + ["head norm"] * bool(self.head_norm)
        return ", ".join([f"{self.heads} heads of {self.head_size}", *extras])


class Sequences(NamedTuple):
    """Where the sequences lie among the tokens. Sequence s is from `cu_seqlens[s]` up to `cu_seqlens[s + 1]`."""

    cu_seqlens: Tensor
    """int32, on the device."""
    bounds: tuple[int, ...]
    """The same on the host, without any empty sequences that pad a graph. A kernel that reads it is not capturable."""
    max_seqlen: int
    """No sequence is longer. In a graph, that holds for every replay."""

    @classmethod
    def equal(cls, count: int, length: int, device: torch.device) -> "Sequences":
        """So many sequences of one length. It copies nothing to the device."""
        end = count * length + 1
        return cls(torch.arange(0, end, length, dtype=torch.int32, device=device), tuple(range(0, end, length)), length)

    @classmethod
    def of(cls, lengths: list[int], device: torch.device) -> "Sequences":
        bounds = torch.tensor([0, *lengths]).cumsum(0)
        return cls(bounds.to(device, torch.int32), tuple(bounds.tolist()), max(lengths))


class Reference(Kernel[EncoderAttentionSpec]):
    """Takes one head and a run of queries at a time, so that its memory is linear in the tokens."""

    name = "encoder attention"
    priority = 0
    capturable = False
    workspace_bytes = 3 * 4 * _MOST_SCORES

    def __call__(self, qkv: Tensor, sequences: Sequences, rope: Tensor | None, head_norm: Tensor | None) -> Tensor:
        spec = self.spec
        out = qkv.new_zeros(len(qkv), spec.heads, spec.head_size)
        if qkv.is_meta:
            return out.flatten(1)
        by_head = qkv.view(len(qkv), 3, spec.heads, spec.head_size)
        for head in range(spec.heads):
            q, k, v = (self._prepare(by_head[:, part, head], part, rope, head_norm)[None, None] for part in range(3))
            for start, end in pairwise(sequences.bounds):
                keys, values = k[:, :, start:end], v[:, :, start:end]
                step = max(_MOST_SCORES // max(end - start, 1), 1)
                for first in range(start, end, step):
                    rows = slice(first, min(first + step, end))
                    result = functional.scaled_dot_product_attention(q[:, :, rows], keys, values, scale=spec.scale)
                    out[rows, head] = result[0, 0]
        return out.flatten(1)

    def _prepare(self, x: Tensor, part: int, rope: Tensor | None, head_norm: Tensor | None) -> Tensor:
        """One head's queries (part 0), keys (1) or values (2), after the norm and RoPE."""
        spec = self.spec
        x = x.float()
        if spec.head_norm and head_norm is not None:
            x = functional.rms_norm(x, x.shape[1:], head_norm[part] if part < 2 else None, spec.head_norm.epsilon)
        if rope is not None and part < 2:
            cos, sin = rope.view(len(x), 2, -1, spec.rope_stride).unbind(1)
            first, second = x.unflatten(1, (-1, 2, spec.rope_stride)).unbind(2)
            x = torch.stack([first * cos - second * sin, second * cos + first * sin], dim=2).flatten(1)
        return x.to(spec.dtype).float()


class EncoderAttentionOp(Op[EncoderAttentionSpec]):
    name = "encoder attention"
    spec_type = EncoderAttentionSpec
    long_context = 2100

    def reference(self, spec: EncoderAttentionSpec, layout: None) -> Reference:
        return Reference(spec)

    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        spec = kernel.spec
        sequences = Sequences.of([3, max(tokens, _EXAMPLE_TOKENS)], random.device)
        tokens = sequences.bounds[-1]
        qkv = random(tokens, 3 * spec.width, dtype=spec.dtype)
        # Scores of about 2, whatever the scale. With larger ones, a key's rounding would decide the result.
        gain = 2 / (spec.scale * spec.head_size**0.5)
        qkv[:, : spec.width] *= gain
        rope = random.rope(tokens, spec.head_size) if spec.rope_stride else None
        head_norm = random.norm_weight(2, spec.head_size) * (gain / 2) ** 0.5 if spec.head_norm else None
        return lambda: kernel(qkv.clone(), sequences, rope, head_norm)

    def compare_at_scale(self, kernel: Any, phases: Sequence[Phase], context: int, device: torch.device) -> None:
        self.compare(kernel, context, phases, device)

    def meta_result(self, spec: EncoderAttentionSpec, *arguments: Any) -> Tensor:
        qkv: Tensor = arguments[0]
        return qkv.new_empty(len(qkv), spec.width)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        spec = EncoderAttentionSpec(heads=2, head_size=72, dtype=dtype, scale=1, rope_stride=18, head_norm=Norm(1e-6))
        yield Case("encoder attention", spec)
