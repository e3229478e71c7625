"""Finds the tensors that layers hold, in whatever structures their kernels have packed them."""

import gc
from collections.abc import Iterable, Iterator
from types import BuiltinFunctionType, FunctionType, ModuleType

import torch
from torch import Tensor, UntypedStorage

from engine.model.layers.base import Context, Layer
from engine.model.layers.parallel import Parallel
from engine.spec.kernel import Kernel

# What a layer only refers to. A kernel's own memory, such as the buffers that its peers write to, must stay.
_NOT_OWNED = (Layer, Kernel, Context, Parallel, type, ModuleType, FunctionType, BuiltinFunctionType)


class DiffersError(Exception):
    """Two structures differ in more than their tensors' values."""


def storages_in(values: Iterable[object], device: torch.device) -> dict[int, UntypedStorage]:
    """By address, the memory on this device of the tensors that the values hold, however deep."""
    found: dict[int, UntypedStorage] = {}
    seen: set[int] = set()
    unvisited = list(values)
    while unvisited:
        value = unvisited.pop()
        if id(value) in seen or isinstance(value, _NOT_OWNED):
            continue
        seen.add(id(value))
        if not isinstance(value, Tensor):
            unvisited += gc.get_referents(value)
        elif value.device.type == device.type and value.numel():
            storage = value.untyped_storage()
            found[storage.data_ptr()] = storage
    return found


def paired_storages(old: object, new: object) -> Iterator[tuple[UntypedStorage, UntypedStorage]]:
    """The memory of the tensors at the same places in two structures. Raises DiffersError unless they are alike."""
    if old is new:
        return
    if type(old) is not type(new) or isinstance(old, _NOT_OWNED):
        raise DiffersError
    if isinstance(old, Tensor) and isinstance(new, Tensor):
        if _arrangement(old) != _arrangement(new):
            raise DiffersError
        yield old.untyped_storage(), new.untyped_storage()
        return
    old_parts, new_parts = gc.get_referents(old), gc.get_referents(new)
    if len(old_parts) != len(new_parts) or (not old_parts and (old == new) is not True):
        raise DiffersError
    for parts in zip(old_parts, new_parts, strict=True):
        yield from paired_storages(*parts)


def _arrangement(tensor: Tensor) -> tuple[object, ...]:
    size = tensor.untyped_storage().nbytes()
    return tensor.device, tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), size


def as_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
