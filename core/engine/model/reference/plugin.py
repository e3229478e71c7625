"""The built-in operations and the reference's cache layout, as an ordinary plugin."""

from typing import Any

from engine.model.ops import OPS
from engine.model.reference.attention import TokenMajor
from engine.spec.cache import CacheSpec, KVLayout
from engine.spec.hooks import hookimpl
from engine.spec.op import Op
from engine.spec.target import Target

api_version = 1


@hookimpl
def engine_ops() -> list[Op[Any]]:
    return OPS


@hookimpl
def engine_kv_layout(target: Target, spec: CacheSpec) -> KVLayout:
    return TokenMajor(spec)
