"""The Triton functions that differ between chips. The shared kernels call them, and never ask which chip this is."""

import dataclasses
import functools
import importlib.util
import logging
import pkgutil
from dataclasses import dataclass
from typing import Any

log = logging.getLogger("engine")


@dataclass(frozen=True, kw_only=True)
class Functions:
    """A family's own Triton functions, each as "module:name", so that it loads without Triton. None: the shared one.

    A dot is `dot(weights, scales, x, acc, PACKING)`. It returns acc + weights · xᵀ, for packed weights [BLOCK_N, ...],
    their stored scales [BLOCK_N, runs], x [BLOCK_M, BLOCK_K] in 16 bits, and acc [BLOCK_N, BLOCK_M].
    """

    int4_dot: str | None = None
    """For int4 weights in groups that are multiples of 32 columns, without act-order."""
    fp8_dot: str | None = None
    """For FP8 weights in such groups, where the activations are not FP8. It gets four codes to a 32-bit word."""
    mxfp4_dot: str | None = None
    """For MXFP4 weights, unless there is a `scaled_dot`."""
    fp8_inputs_dot: str | None = None
    """For FP8 activations, in tiles of under 64 tokens: `dot(weights, x)` returns weights · xᵀ without any scale."""
    scaled_dot: str | None = None
    """For MXFP4 weights in groups of 32, on a chip with instructions for them. They stay as stored, and take no GEMV.

    If the checkpoint allows it, x is FP8 and acc is None.
    """
    fp16_gemv: str | None = None
    """In place of `triton_gemv.fma_gemv`, for fp16 models without act-order. It gets quantized `few_tokens` too."""
    widen_fp8: str | None = None
    """`widen_fp8(codes, dtype, FNUZ)`, the exact cast of a tile. None, with `fp8_matmul` tiles: the compiler's."""
    widen_fp8_pairs: str | None = None
    """In place of `triton_casts.widen_fp8_pairs`, for an MLA cache on a chip without an FP8 cast."""
    score_keys: str | None = None
    """In place of `attention.triton_scores.score_keys`: a tile of GQA's queries times a tile of its keys."""
    assembly: tuple[str, ...] = ()
    """The fields whose functions hold inline assembly. On another family's GPU, the shared ones stand in."""

    def __post_init__(self) -> None:
        names = {each.name: getattr(self, each.name) for each in dataclasses.fields(self) if each.name != "assembly"}
        for field, name in names.items():
            if name is not None and (not isinstance(name, str) or name.count(":") != 1):
                raise ValueError(f'Functions.{field} must be None or "module:name", not {name!r}')
        if unknown := set(self.assembly) - names.keys():
            raise ValueError(f"Functions.assembly must hold names out of {list(names)}, not {sorted(unknown)}")

    def without_assembly(self) -> "Functions":
        changes: dict[str, Any] = dict.fromkeys(self.assembly)
        return dataclasses.replace(self, **changes, assembly=())


@functools.cache
def if_installed(name: str, field: str) -> str | None:
    """A bundled family's function, for the released field of `Tiles` that selects it."""
    package = name.partition(".")[0]
    if importlib.util.find_spec(package):
        return name
    log.warning("Tiles.%s needs %s, which is not installed. Slower kernels stand in.", field, package.replace("_", "-"))
    return None


@dataclass(frozen=True, eq=False, repr=False)  # hashed at every launch, so by identity
class Resolved:
    """The functions of one kernel, as a constant."""

    dot: Any
    gemv: Any
    dequantize: Any
    widen_fp8: Any
    widen_fp8_pairs: Any
    score_keys: Any
    # Those of Triton's back end, whichever family's tiles it compiles:
    load_streaming: Any
    load_tokens: Any
    pin_layout: Any
    await_dot: Any
    disguise: Any

    def __repr__(self) -> str:
        return " ".join(f"{each.fn.__module__}:{each.fn.__name__}" for each in vars(self).values())


@functools.cache
def resolve(*names: str, backend: str) -> Resolved:
    """The `names` are in the order of `Resolved`'s fields."""
    own = [f"{backend}:{name}" for name in ("load_streaming", "load_tokens", "pin_layout", "await_dot", "disguise")]
    return Resolved(*map(pkgutil.resolve_name, (*names, *own)))
