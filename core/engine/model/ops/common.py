"""What the built-in operations' examples share."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from engine.model.reference.weights import randomize
from engine.spec.examples import MismatchError, Random
from engine.spec.kernel import Norm
from engine.spec.linear import LinearSpec
from engine.spec.moe import MoeSpec, Routing
from engine.spec.op import Case
from engine.spec.weights import Matrix, WeightFormat

_BEYOND_CACHES = 640 * 2**20  # bytes; the largest last-level cache holds 256 MiB
_MOST_COPIES = 48

NORM = Norm(1e-6)
FORMATS = {
    "block FP8": WeightFormat("fp8", 128, 128, fp8_inputs=True),
    "channel FP8": WeightFormat("fp8", fp8_inputs=True),
    "FP8 for 16-bit inputs": WeightFormat("fp8"),
    "int4": WeightFormat("int4", 32),
    "int4 with zero points": WeightFormat("int4", 96, zero_points=True),
    "scattered int4": WeightFormat("int4", 64, zero_points=True, scattered=True),
    "MXFP4": WeightFormat("mxfp4", 32),
    "MXFP4 for narrow inputs": WeightFormat("mxfp4", 32, fp8_inputs=True),
    "NVFP4": WeightFormat("nvfp4", 16),
    "MXFP8": WeightFormat("mxfp8", 32),
    "int8 with zero points": WeightFormat("int8", 64, zero_points=True),
}


def residual_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype == torch.float16 else dtype


def format_cases(form: WeightFormat, dtype: torch.dtype) -> list[Case]:
    """The kit's cases for a plugin's weight format: a dense layer, and experts."""
    size = 2 * max(form.group, form.block_rows, 32)
    linear = LinearSpec(
        in_features=size, out_features=size, weight_format=form, dtype=dtype, input_dtype=dtype, output_dtype=dtype
    )
    experts = MoeSpec(
        hidden_size=size,
        expert_size=size,
        experts=3,
        routing=Routing(top_k=2),
        norm=NORM,
        dtype=dtype,
        residual_dtype=residual_dtype(dtype),
        gate_up_format=form,
        down_format=form,
    )
    return [Case(f"linear, {form.describe()}", linear), Case(f"experts, {form.describe()}", experts)]


def random_matrix(random: Random, form: WeightFormat, *shape: int, dtype: torch.dtype) -> Matrix:
    empty = Matrix.empty(form, shape, dtype, random.device)
    return randomize(empty, form, shape[-1] ** -0.5, random.generator)


def count_copies(bytes_each: int) -> int:
    """How many copies of some data outgrow the GPU's caches, so that a timing reads memory as a real step does."""
    return min(_BEYOND_CACHES // bytes_each + 1, _MOST_COPIES)


def exact_in_fp8(x: Tensor, norm_weight: Tensor | None) -> Tensor:
    """Inputs near x that are powers of two after the norm. Rounding others can cost a gated GEMM its tolerance."""
    sizes = x.float().abs()
    powers = x.sign() * sizes.clamp(min=sizes.mean() / 16).log2().round().exp2()
    return (powers if norm_weight is None else powers / norm_weight).to(x.dtype)


def run_all(comparisons: Iterable[Callable[[], None]]) -> None:
    """Raises the first mismatch only at the end: where kernels are only compiled, every comparison fails."""
    errors = []
    for comparison in comparisons:
        try:
            comparison()
        except MismatchError as error:
            errors.append(error)
    if errors:
        raise errors[0]
