"""Every kind of spec, for the messages and files that hold one."""

import torch

from engine.ops.attention import PagedAttentionSpec
from engine.ops.delta import DeltaRuleSpec
from engine.ops.latent import LatentAttentionSpec
from engine.ops.linear import LinearSpec
from engine.ops.moe import MoeSpec
from engine.ops.sampling import SamplingSpec

AnySpec = LinearSpec | PagedAttentionSpec | LatentAttentionSpec | DeltaRuleSpec | MoeSpec | SamplingSpec


def decode_dtype(kind: type, text: object) -> torch.dtype:
    """msgspec's hook for what `str` made of one."""
    dtype = getattr(torch, str(text).removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{text!r} is not a dtype")
    return dtype
