"""Reads a PEFT adapter, and refuses it unless the model can apply all of it exactly."""

import hashlib
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import safetensors.torch
import torch
from safetensors import SafetensorError
from torch import Tensor

from engine.config.lora import AdapterBase
from engine.model.checkpoint.textfile import read_bytes
from engine.model.lora.files import CONFIG
from engine.model.lora.names import has_suffix, short_name, tensor_names
from engine.model.lora.settings import MERGE, AdapterSettings, layer_index
from engine.utils.errors import EngineError

_TENSOR = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
_OTHER_BASE = "It was trained on another base model. Serve that one."
_DUMMY_STD = 0.01
_MOST_BYTES = 2**32 - 1  # msgpack's limit for a bytes field


class AdapterWeights(NamedTuple):
    """An adapter as the ranks take it."""

    key: bytes
    """The hash of `data`."""
    data: bytes
    """In the safetensors format, by short names, in the model's dtype, and with each B multiplied by its scale."""


def read_weights(path: Path, settings: AdapterSettings, base: AdapterBase) -> AdapterWeights:
    try:
        stored = safetensors.torch.load(read_bytes(path))
    except (SafetensorError, KeyError) as error:
        raise EngineError(f"{path.name} is damaged or cut short ({error}). Copy it again.") from None
    pairs: dict[str, dict[str, Tensor]] = {}
    for name, tensor in sorted(stored.items()):
        if not (found := _TENSOR.fullmatch(name)):
            raise EngineError(f"It holds {name}. Only the lora_A and lora_B of linear layers are supported. {MERGE}")
        pairs.setdefault(found[1], {})[found[2]] = tensor
    if not pairs:
        raise EngineError(f"{path.name} holds no tensors. Save the adapter again.")
    dtype = getattr(torch, base.dtype)
    tensors = {}
    for module, pair in pairs.items():
        _check_module(module, pair, settings, base)
        a_name, b_name = tensor_names(short_name(module))
        tensors[a_name] = pair["A"].to(dtype)
        tensors[b_name] = (pair["B"].float() * settings.scale(module)).to(dtype)
        # Kernels multiply other requests' zeroed rows by these weights too, so a NaN would reach those requests.
        if not (tensors[a_name].isfinite().all() and tensors[b_name].isfinite().all()):
            raise EngineError(
                f"Its weights for {module} are NaN, or too large for {base.dtype}. Check them and its alpha."
            )
    _check_depth(max(map(layer_index, pairs)), settings, base)
    return _serialized(tensors)


def _check_module(module: str, pair: Mapping[str, Tensor], settings: AdapterSettings, base: AdapterBase) -> None:
    shape = base.modules.get(short_name(module))
    if not shape:
        raise EngineError(_why_no_slots(module, base))
    if len(pair) < 2 or not all(tensor.ndim == 2 and tensor.is_floating_point() for tensor in pair.values()):
        raise EngineError(f"It needs a lora_A and a lora_B for {module}, both matrices of floats. Save it again.")
    if (own := (pair["B"].shape[0], pair["A"].shape[1])) != shape:
        raise EngineError(f"Its {module} is {list(own)}, and the model's is {list(shape)}. {_OTHER_BASE}")
    rank = settings.rank(module)
    if pair["A"].shape[0] != rank or pair["B"].shape[1] != rank:
        raise EngineError(f"Its weights for {module} are not of rank {rank}, as {CONFIG} says. Correct that file.")
    if not settings.targets(module):
        raise EngineError(f"It has weights for {module}, which its {CONFIG} does not target. Correct that file.")


def _why_no_slots(module: str, base: AdapterBase) -> str:
    last = module.rpartition(".")[2]
    deepest = max(map(layer_index, base.modules))
    if layer_index(module) > deepest and re.sub(r"\d+", str(deepest), short_name(module), count=1) in base.modules:
        return f"It has weights for {module}, and the model has no such layer. {_OTHER_BASE}"
    known = ", ".join(sorted({name.rpartition(".")[2] for name in base.modules}))
    return (
        f"It has weights for {module}, which takes no adapters. Only these do, in the text model and outside experts: "
        f"{known}. If --lora-target-modules leaves out {last}, add it. Otherwise: {MERGE}"
    )


def _check_depth(deepest: int, settings: AdapterSettings, base: AdapterBase) -> None:
    """An adapter for all layers must reach the model's last, or else its base had fewer."""
    targets = settings.target_modules
    if not isinstance(targets, list) or settings.exclude_modules or settings.layers_to_transform not in (None, []):
        return
    wanted = max((layer_index(module) for module in base.modules if has_suffix(module, targets)), default=0)
    if deepest < wanted:
        raise EngineError(
            f"Its weights end at layer {deepest}, and the model goes on to {wanted}. {_OTHER_BASE} "
            f"If it is meant for only some layers, list them as layers_to_transform in its {CONFIG}."
        )


def dummy_weights(path: str, base: AdapterBase) -> AdapterWeights:
    """Random weights of the highest rank, for every module. They depend only on `path`."""
    generator = torch.Generator().manual_seed(zlib.crc32(path.encode()))
    tensors = {}
    for module, (rows, columns) in base.modules.items():
        for name, shape in zip(tensor_names(module), ((base.max_rank, columns), (rows, base.max_rank)), strict=True):
            tensors[name] = (torch.randn(shape, generator=generator) * _DUMMY_STD).to(getattr(torch, base.dtype))
    return _serialized(tensors)


def _serialized(tensors: dict[str, Tensor]) -> AdapterWeights:
    data = safetensors.torch.save(tensors)
    if len(data) > _MOST_BYTES:
        raise EngineError(f"It takes 4 GiB or more. {MERGE}")
    return AdapterWeights(hashlib.blake2b(data, digest_size=16).digest(), data)
