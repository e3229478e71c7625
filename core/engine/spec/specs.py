"""Every kind of spec, for the messages and files that hold one."""

import torch

from engine.spec.attention import PagedAttentionSpec
from engine.spec.gdn import DeltaRuleSpec
from engine.spec.linear import LinearSpec
from engine.spec.mla import LatentAttentionSpec
from engine.spec.moe import MoeSpec
from engine.spec.sampling import SamplingSpec

AnySpec = LinearSpec | PagedAttentionSpec | LatentAttentionSpec | DeltaRuleSpec | MoeSpec | SamplingSpec


def decode_dtype(kind: type, text: object) -> torch.dtype:
    """msgspec's hook for what `str` made of one."""
    dtype = getattr(torch, str(text).removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{text!r} is not a dtype")
    return dtype
