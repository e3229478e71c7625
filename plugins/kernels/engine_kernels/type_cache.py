"""Caches the types that Triton's interpreter builds anew for every operation, which takes half of its time.

Triton's own code still makes each one, and checks it, the first time.
"""

from typing import Any

import triton.language as tl
from triton.runtime import interpreter


def install() -> None:
    _cache_block_types()
    _cache_tensor_fields()
    _cache_numpy_dtypes()
    _skip_needless_broadcasts()


def _cache_block_types() -> None:
    build = tl.block_type.__init__
    known: dict[tuple[Any, ...], dict[str, Any]] = {}
    shapes: dict[tuple[Any, ...], Any] = {}

    def initialize(kind: Any, element_ty: Any, shape: Any) -> None:
        sizes = tuple([getattr(size, "value", size) for size in shape])
        if not isinstance(element_ty, tl.dtype) or not all(type(size) is int for size in sizes):
            build(kind, element_ty, shape)
        elif fields := known.get((element_ty.name, sizes)):
            vars(kind).update(fields)
        else:
            build(kind, element_ty, shape)
            kind.shape = shapes.setdefault(sizes, kind.shape)  # so that equal shapes are the same object
            known[element_ty.name, sizes] = dict(vars(kind))

    tl.block_type.__init__ = initialize


def _cache_tensor_fields() -> None:
    build = tl.tensor.__init__
    known: dict[str, dict[str, Any]] = {}

    def initialize(tensor: Any, handle: Any, type: Any) -> None:
        if fields := known.get(type.name):
            vars(tensor).update(fields, handle=handle)
        else:
            build(tensor, handle, type)
            known[type.name] = vars(tensor) | {"handle": None}

    tl.tensor.__init__ = initialize


def _cache_numpy_dtypes() -> None:
    find = interpreter._get_np_dtype
    known: dict[str, Any] = {}

    def numpy_dtype(kind: Any) -> Any:
        if kind.name not in known:
            known[kind.name] = find(kind)
        return known[kind.name]

    interpreter._get_np_dtype = numpy_dtype


def _skip_needless_broadcasts() -> None:
    semantic = interpreter.interpreter_semantic
    broadcast = semantic.broadcast_impl_value

    def broadcast_if_needed(left: Any, right: Any) -> Any:
        if getattr(left.type, "shape", None) is getattr(right.type, "shape", None):
            return left, right
        return broadcast(left, right)

    semantic.broadcast_impl_value = broadcast_if_needed
