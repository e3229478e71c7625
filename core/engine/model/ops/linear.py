"""The linear operation: a GEMM with its norm, bias, gate and residual add."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec
import torch
from torch import Tensor

from engine.model.ops.common import FORMATS, NORM, count_copies, exact_in_fp8, random_matrix, residual_dtype
from engine.model.reference.linear import Linear
from engine.spec.activation import Activation
from engine.spec.examples import FP8_ERROR, Random, require_close
from engine.spec.kernel import Phase
from engine.spec.linear import LinearKernel, LinearSpec, LinearWeights
from engine.spec.op import Case, Op


class LinearOp(Op[LinearSpec]):
    name = "linear"
    spec_type = LinearSpec
    kernel_type = LinearKernel
    hook = "engine_quantization"

    def reference(self, spec: LinearSpec, layout: None) -> Linear:
        return Linear(spec)

    def example(self, kernel: LinearKernel, tokens: int, random: Random, *, fp8: bool = False) -> Callable[[], Tensor]:
        spec = kernel.spec
        weights = linear_weights(spec, random)
        # A wider input is there to hold values that `dtype` cannot.
        spread = 3 if spec.input_dtype == spec.dtype else 1e5
        x = random(tokens, spec.in_features, dtype=spec.input_dtype, spread=spread)
        if fp8:
            x = exact_in_fp8(x, weights.norm)
        out = random(tokens, spec.out_features, dtype=spec.output_dtype)
        packed = kernel.pack(weights)

        def call() -> Tensor:
            kernel(x, packed, out)
            return out

        return call

    def compare(self, kernel: LinearKernel, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        fp8 = kernel.rounds_inputs
        expected = self.example(Linear(kernel.spec), tokens, Random(device), fp8=fp8)()
        got = self.example(kernel, tokens, Random(device), fp8=fp8)()
        require_close("result", got, expected, kernel.spec.dtype, max(FP8_ERROR * fp8, kernel.tolerance))

    def timed_calls(self, kernel: LinearKernel, tokens: int, random: Random) -> list[Callable[[], object]]:
        spec = kernel.spec
        x = random(tokens, spec.in_features, dtype=spec.input_dtype)
        out = random(tokens, spec.out_features, dtype=spec.output_dtype)
        copies = count_copies(linear_weights(spec, random).matrix.values.nbytes)
        return [partial(kernel, x, kernel.pack(linear_weights(spec, random)), out) for _ in range(copies)]

    def tuning_key(self, spec: LinearSpec) -> LinearSpec:
        """Leaves out the norm, which on several ranks the reduce before it applies."""
        return msgspec.structs.replace(spec, norm=None, input_dtype=spec.dtype)

    def cases(self, dtype: torch.dtype, fp8: torch.dtype) -> Iterator[Case]:
        residual = residual_dtype(dtype)

        def case(name: str, inputs: int, outputs: int, **features: Any) -> Case:
            features = {"input_dtype": residual if "norm" in features else dtype, "output_dtype": dtype} | features
            return Case(
                f"linear, {name}", LinearSpec(in_features=inputs, out_features=outputs, dtype=dtype, **features)
            )

        yield case("norm, bias and gate", 200, 75, norm=NORM, bias=True, gated=True)
        yield case("GELU", 72, 40, gated=True, activation=Activation("gelu_tanh"))
        yield case("long rows and residual", 2040, 40, residual=True, output_dtype=residual)
        yield case("logits", 200, 75, norm=NORM, output_dtype=torch.float32)
        yield case("long rows of FP8", 2048, 128, weight_format=FORMATS["block FP8"], norm=NORM)
        yield case("long rows of int4", 2048, 20, weight_format=FORMATS["int4"], norm=NORM, gated=True)
        for name, form in FORMATS.items():
            if form.fp8_inputs:
                yield case(name, 256, 128, weight_format=form, norm=NORM, gated=True)
            else:
                yield case(name, 352, 72, weight_format=form, bias=True)


def linear_weights(spec: LinearSpec, random: Random) -> LinearWeights:
    return LinearWeights(
        random_matrix(random, spec.weight_format, spec.weight_rows, spec.in_features, dtype=spec.dtype),
        random(spec.weight_rows, dtype=spec.dtype) if spec.bias else None,
        random.norm_weight(spec.in_features) if spec.norm else None,
    )
