"""Specs as plain data, for the messages and files that hold one."""

from typing import Any

import msgspec
import torch

from engine.spec.kernel import Spec


def encode_spec(spec: Spec) -> dict[str, Any]:
    """Its fields, and under "type" the name of its class. `Registry.decode_spec` is the inverse."""
    fields: dict[str, Any] = msgspec.to_builtins(spec, enc_hook=str)
    return fields


def decode_dtype(kind: type, text: object) -> torch.dtype:
    """msgspec's hook for a dtype that `str` has encoded."""
    dtype = getattr(torch, str(text).removeprefix("torch."), None)
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"{text!r} is not a dtype")
    return dtype
