"""What Triton's interpreter lacks or gets wrong, so that it can run the kernels' source as it is shipped.

It has no bf16 arithmetic, rounds to FP8 wrongly, and before 3.8 knows neither e4m3fnuz nor `dot_scaled`. It has no
inline assembly. Each is supplied here from its definition, with PyTorch's number formats. Its loads and stores, which
follow any pointer, are held to `Bounds`.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from numpy.typing import NDArray
from triton.runtime import interpreter
from triton.runtime.interpreter import TensorHandle

from engine_kernels import type_cache
from engine_kernels.bounds import Bounds

_NARROW = {"bf16": torch.bfloat16, "fp8e4nv": torch.float8_e4m3fn, "fp8e4b8": torch.float8_e4m3fnuz}
_E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)


def _numbers(handle: Any) -> NDArray[Any]:
    """A handle's values, with the formats that NumPy lacks widened to fp32."""
    data: NDArray[Any] = handle.data
    if dtype := _NARROW.get(handle.dtype.scalar.name):
        return torch.from_numpy(np.array(data).view(f"i{data.itemsize}")).view(dtype).float().numpy()
    return data


def _stored(numbers: NDArray[Any], kind: Any) -> Any:
    """A handle with the numbers rounded to Triton's dtype `kind`."""
    storage = interpreter._get_np_dtype(kind.scalar)
    if dtype := _NARROW.get(kind.scalar.name):
        narrow = torch.from_numpy(np.array(numbers, np.float32)).to(dtype)
        return TensorHandle(narrow.view(torch.int16 if dtype.itemsize == 2 else torch.int8).numpy().view(storage), kind)
    return TensorHandle(numbers.astype(storage), kind)


def _scaled(handle: Any, scales: Any) -> NDArray[Any]:
    """One side of `dot_scaled`, as [rows, K]. Bytes hold two e2m1 codes."""
    if handle.dtype.scalar == tl.uint8:
        values = _E2M1[np.stack([handle.data & 15, handle.data >> 4], -1)].reshape(len(handle.data), -1)
    else:
        values = _numbers(handle).astype(np.float32)
    factors = 1 if scales is None else np.exp2(scales.data.astype(np.float32) - 127).repeat(32, -1)
    return np.asarray(values * factors)


def _parts(handle: Any, dtype: Any) -> NDArray[Any]:
    """The narrower numbers that each element holds, along a new last axis."""
    parts: NDArray[Any] = np.array(handle.data)[..., None].view(dtype)
    return parts


def _joined(parts: NDArray[Any], like: Any) -> Any:
    """The inverse of `_parts`."""
    return TensorHandle(np.ascontiguousarray(parts).view(like.data.dtype)[..., 0], like.dtype.scalar)


class _Format(str):
    """A format argument of `dot_scaled`. Triton 3.7 expects a constant, and 3.8 a string."""

    @property
    def value(self) -> str:
        return str(self)


@dataclasses.dataclass
class _Assembled:
    result: Any

    def get_result(self, index: int) -> Any:
        return self.result


class _Builder(interpreter.InterpreterBuilder):  # type: ignore[misc]
    bounds: Bounds | None = None

    def _check(self, verb: str, pointers: Any, mask: Any) -> None:
        if self.bounds:
            self.bounds.check(verb, pointers.data, mask.data, max(pointers.get_element_ty().primitive_bitwidth // 8, 1))

    def create_masked_load(self, pointers: Any, mask: Any, *rest: Any) -> Any:
        self._check("reads", pointers, mask)
        return super().create_masked_load(pointers, mask, *rest)

    def create_masked_store(self, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        self._check("writes", pointers, mask)
        return super().create_masked_store(pointers, values, mask, *rest)

    def create_atomic_rmw(self, operation: Any, pointers: Any, values: Any, mask: Any, *rest: Any) -> Any:
        self._check("writes", pointers, mask)
        return super().create_atomic_rmw(operation, pointers, values, mask, *rest)

    def create_int_to_ptr(self, *given: Any) -> Any:
        self.bounds = None  # a table of addresses can lead to any tensor
        return super().create_int_to_ptr(*given)

    def get_bf16(self, value: float) -> Any:
        return _stored(np.array([value]), tl.bfloat16)

    def cast_impl(self, source: Any, kind: Any) -> Any:
        return _stored(_numbers(source), kind.scalar)

    def create_fp_to_fp(self, source: Any, kind: Any, rounding: Any) -> Any:
        return self.cast_impl(source, kind)

    def binary_op(self, left: Any, right: Any, operation: Callable[..., Any]) -> Any:
        if left.dtype.scalar != tl.bfloat16:
            return super().binary_op(left, right, operation)
        result = operation(_numbers(left), _numbers(right))
        return TensorHandle(result, tl.int1) if result.dtype == np.bool_ else _stored(result, tl.bfloat16)

    def create_dot(self, left: Any, right: Any, acc: Any, *_: object) -> Any:
        left, right = (_numbers(side).astype(acc.data.dtype) for side in (left, right))
        return TensorHandle(left @ right + acc.data, acc.dtype.scalar)

    def create_dot_scaled(self, left: Any, left_scales: Any, _: Any, right: Any, right_scales: Any, *rest: Any) -> Any:
        transposed = _scaled(TensorHandle(right.data.T, right.dtype), right_scales).T
        return TensorHandle(_scaled(left, left_scales) @ transposed + rest[-1].data, tl.float32)

    def create_inline_asm(self, text: str, constraints: str, values: list[Any], *_: object) -> _Assembled:
        if not text:
            return _Assembled(values[0])
        if text in ("fma.rn.bf16x2 $0, $1, $2, $3;", "fma.rn.f16x2 $0, $1, $2, $3;"):
            x, y, z = (_numbers(each).astype(np.float64) for each in values)
            return _Assembled(_stored(x * y + z, values[0].dtype.scalar))
        if text in ("mul.rn.bf16x2 $0, $1, $2;", "mul.rn.f16x2 $0, $1, $2;"):
            x, y = (_numbers(each).astype(np.float64) for each in values)
            return _Assembled(_stored(x * y, values[0].dtype.scalar))
        if text == "v_pk_mul_f16 $0, $1, $2":
            left, right = (_parts(each, np.float16) for each in values)
            return _Assembled(_joined(left * right, values[0]))
        if text == "v_pk_ashrrev_i16 $0, $1, $2":
            distances, halves = (_parts(each, np.int16) for each in values)
            return _Assembled(_joined(halves >> distances, values[1]))
        if text == "v_perm_b32 $0, $1, $2, $3":
            high, low, selectors = (_parts(each, np.uint8) for each in values)
            table = np.concatenate([low, high, np.zeros_like(low)], -1)
            if ((selectors > 7) & (selectors != 12)).any():
                raise NotImplementedError("of v_perm_b32's selectors over 7, the interpreter has only 12, for a zero")
            return _Assembled(_joined(np.take_along_axis(table, np.minimum(selectors, 8), -1), values[0]))
        if text != "v_dot2_f32_f16 $0, $1, $2, $3":
            raise NotImplementedError(f"the interpreter cannot run the assembly {text!r}")
        left, right = (_parts(each, np.float16).astype(np.float32) for each in values[:2])
        return _Assembled(TensorHandle((left * right).sum(-1) + values[2].data, tl.float32))


@functools.cache
def install() -> None:
    """Patches Triton's interpreter, once."""
    type_cache.install()
    builder = interpreter.interpreter_builder
    builder.__class__ = _Builder
    tl.float8e4b8.to_ir = lambda _: tl.float8e4b8
    tl.constexpr.__rmod__ = lambda constant, number: tl.constexpr(number % constant.value)
    scaled = interpreter.interpreter_semantic.dot_scaled
    interpreter.interpreter_semantic.dot_scaled = lambda *given: scaled(
        *(_Format(each) if isinstance(each, str) else each for each in given)
    )
    # Two things take most of its time: checks that it never reports, and patching the language again in each call.
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    called = interpreter.InterpretedFunction.__call__

    def call(function: Any, *arguments: object, **constants: object) -> Any:
        if function.fn.__globals__.get("tl") is tl:  # the launch has patched just what it uses
            return function.rewrite()(*arguments, **constants)
        return called(function, *arguments, **constants)

    interpreter.InterpretedFunction.__call__ = call
    to_host = interpreter.GridExecutor._init_args_hst

    def bounded(executor: Any, *given: Any) -> Any:
        arguments, named = to_host(executor, *given)
        builder.bounds = Bounds([*arguments, *named.values()])
        return arguments, named

    interpreter.GridExecutor._init_args_hst = bounded
