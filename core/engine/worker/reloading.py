"""Loads other weights into the memory of the present ones, so that captured graphs stay valid."""

from collections.abc import Iterable

import torch
from torch import UntypedStorage

from engine.model.checkpoint.stored import Reader
from engine.model.layers.base import Layer
from engine.planner.plan import Plan
from engine.worker.layer_memory import DiffersError, as_bytes, paired_storages, storages_in


def reload_in_place(plan: Plan, layers: Iterable[Layer], reader: Reader) -> bool:
    """Loads each layer again, and copies the result over its old tensors. It needs room for one more layer.

    Returns False if some layer had to keep its new tensors, as when the new checkpoint unties the head. Graphs that
    were captured before are then invalid.
    """
    written: set[int] = set()
    in_place = True
    for layer in layers:
        old = dict(vars(layer))
        old_storages = storages_in(old.values(), reader.device)  # this also keeps their addresses from being reused
        layer.load(reader, plan.kernel(layer.spec) if layer.spec else None)
        try:
            _copy_back(layer, old, written)
        except DiffersError:
            in_place = False
        else:
            vars(layer).update(old)
            # A layer may have replaced a tensor inside one of its own parts.
            in_place &= old_storages.keys() <= storages_in(old.values(), reader.device).keys()
    return in_place


def _copy_back(layer: Layer, old: dict[str, object], written: set[int]) -> None:
    """`written` has the addresses that earlier layers have filled. Layers may share those, if they still agree."""
    if layer.host_bytes or old.keys() != vars(layer).keys():  # its tensors may hold addresses in host memory
        raise DiffersError
    copies: dict[int, tuple[UntypedStorage, UntypedStorage]] = {}
    for name, value in vars(layer).items():
        for target, source in paired_storages(old[name], value):
            address = target.data_ptr()
            if address == source.data_ptr():
                continue
            if address not in written:
                copies[address] = target, source
            elif not torch.equal(as_bytes(target), as_bytes(source)):
                raise DiffersError
    for target, source in copies.values():
        target.copy_(source)
    written.update(copies)
