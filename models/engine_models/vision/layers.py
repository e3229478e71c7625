"""The layers of an encoder. Its GEMMs are the decoder's, so they may be quantized."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from engine.layers import Activation, Context, Layer, Linear, Reader, Stored
from engine.plugin import LinearKernel, LinearSpec, LinearWeights, Matrix, Norm, ReduceSpec
from engine_ops.encoder import AddNormSpec, AddNormWeights, EncoderAttentionSpec, EncoderGeluSpec, Sequences

GeluName = Literal["gelu", "gelu_pytorch_tanh", "gelu_new"]
"""As config.json spells it. `gelu` is the exact form."""
ActivationName = GeluName | Literal["silu"]
"""SiLU is only for a gated MLP."""


@dataclass(frozen=True)
class NormKind:
    """LayerNorm, or RMSNorm."""

    kind: Literal["layer", "rms"]
    epsilon: float
    offset: float = 0
    """Added to the stored weight."""


class Parameter(Layer):
    """A tensor that every rank holds whole, in `dtype` or else the model's."""

    def __init__(self, context: Context, name: str, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
        self._stored = Stored(name, shape)
        self._dtype = dtype or context.dtype
        super().__init__(context, None, [self._stored])

    def load(self, reader: Reader, kernel: None) -> None:
        self.values = reader.fetch(self._stored, self._dtype)


class Dense(Layer):
    """An unquantized GEMM whose weight is not stored as a linear layer's.

    It is a convolution's whose stride is its size, [outputs, channels, ...], or if `transposed`, [inputs, outputs].
    """

    spec: LinearSpec

    def __init__(
        self, context: Context, name: str, shape: tuple[int, ...], *, bias: bool = False, transposed: bool = False
    ) -> None:
        flat = (shape[0], torch.Size(shape[1:]).numel())
        outputs, inputs = flat[::-1] if transposed else flat
        self._transposed = transposed
        self._weight = Stored(name, flat, other_shapes=(shape,))
        self._biases = [Stored(name.removesuffix("weight") + "bias", (outputs,))] * bias
        dtypes: dict[str, Any] = dict.fromkeys(("dtype", "input_dtype", "output_dtype"), context.dtype)
        spec = LinearSpec(in_features=inputs, out_features=outputs, bias=bias, **dtypes)
        super().__init__(context, spec, [self._weight, *self._biases])

    def load(self, reader: Reader, kernel: LinearKernel) -> None:
        weight = reader.fetch(self._weight, self.spec.dtype).flatten(1)
        if self._transposed:
            weight = weight.T.contiguous()
        bias = reader.read(self._biases, self.spec.dtype) if self._biases else None
        self._kernel = kernel
        self._packed = kernel.pack(LinearWeights(Matrix(weight), bias))

    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(len(x), self.spec.out_features)
        self._kernel(x, self._packed, out)
        return out


def linear(context: Context, weights: Sequence[Stored], **options: Any) -> Linear:
    """A `Linear` that is dense unless its tensors are quantized: quantizers often skip a tower without listing it."""
    return Linear(context, weights, usually_dense=True, **options)


class RowParallel:
    """The last GEMM of a sublayer, and the all-reduce of its result, which an `AddNorm` then adds to the residual."""

    def __init__(self, context: Context, weight: Stored, *, bias: bool, spare: bool = False) -> None:
        self._parallel = parallel = context.parallel
        # As in a decoder, an fp16 model's update is computed in fp32, and scaled down to cross the ranks.
        self._accumulates = parallel.size > 1 or context.residual_dtype != context.dtype
        self._linear = linear(context, [weight], bias=bias, residual=self._accumulates, spare=spare)
        if self._accumulates:
            context.layers.remove(self._linear.reduce)
        wire = ReduceSpec(
            hidden_size=weight.shape[0], ranks=parallel.size, dtype=context.dtype, residual_dtype=context.residual_dtype
        )
        self.scale = wire.wire_scale
        """What the result is multiplied by."""
        self.dtype = context.dtype if parallel.size > 1 else context.residual_dtype

    def __call__(self, x: Tensor) -> Tensor:
        if not self._accumulates:
            return self._linear(x)
        spec = self._linear.spec
        update = x.new_zeros(len(x), spec.out_features, dtype=spec.output_dtype)
        self._linear.accumulate(x, update)
        if self.dtype != update.dtype:
            update = torch.mul(update, self.scale, out=torch.empty_like(update, dtype=self.dtype))
        self._parallel.all_reduce(update)
        return update


class AddNorm(Layer):
    """A norm of the residual. With `after`, that layer's result is first added to the residual, in place.

    Without a `name`, it has no weight. `post_norm` names an RMSNorm of the update. `input_dtype` is by default the
    residual's.
    """

    spec: AddNormSpec

    def __init__(
        self,
        context: Context,
        name: str | None,
        size: int,
        norm: NormKind,
        *,
        after: RowParallel | None = None,
        post_norm: str | None = None,
        input_dtype: torch.dtype | None = None,
    ) -> None:
        self._offset = norm.offset
        names = {"weight": name and f"{name}.weight", "post_norm": post_norm and f"{post_norm}.weight"}
        if norm.kind == "layer":
            names["bias"] = f"{name}.bias"
        self._parts = {role: Stored(each, (size,)) for role, each in names.items() if each}
        spec = AddNormSpec(
            size=size,
            dtype=context.dtype,
            residual_dtype=input_dtype or context.residual_dtype,
            kind=norm.kind,
            epsilon=norm.epsilon,
            update_dtype=after.dtype if after else None,
            update_scale=1 / after.scale if after else 1.0,
            post_norm=Norm(norm.epsilon) if post_norm else None,
        )
        super().__init__(context, spec, list(self._parts.values()))

    def load(self, reader: Reader, kernel: Any) -> None:
        tensors = {role: reader.fetch(part, torch.float32) for role, part in self._parts.items()}
        if "weight" in tensors:
            tensors["weight"] = tensors["weight"] + self._offset
        else:
            tensors["weight"] = torch.ones(self.spec.size, device=reader.device)
        self._kernel = kernel
        self._weights = AddNormWeights(**tensors)

    def __call__(self, residual: Tensor, update: Tensor | None = None) -> Tensor:
        hidden_states: Tensor = self._kernel(residual, update, self._weights)
        return hidden_states


class SelfAttention(Layer):
    """Everything between the QKV projection and the output projection. `head_norms` names those of q and k."""

    def __init__(self, context: Context, spec: EncoderAttentionSpec, head_norms: Sequence[str] = ()) -> None:
        self._norms = [Stored(f"{name}.weight", (spec.head_size,)) for name in head_norms]
        super().__init__(context, spec, self._norms)

    def load(self, reader: Reader, kernel: Any) -> None:
        self._kernel = kernel
        self._head_norm = reader.read(self._norms, torch.float32).view(2, -1) if self._norms else None

    def __call__(self, qkv: Tensor, sequences: Sequences, rope: Tensor | None) -> Tensor:
        out: Tensor = self._kernel(qkv, sequences, rope, self._head_norm)
        return out


class _Gelu(Layer):
    def load(self, reader: Reader, kernel: Any) -> None:
        self.kernel = kernel


class Activated:
    """activation(x · weightᵀ + bias). Of two weights, the first is the gate of the second."""

    def __init__(self, context: Context, weights: Sequence[Stored], activation: ActivationName, *, bias: bool) -> None:
        gated = len(weights) == 2
        self._gelu = None
        if gated and activation != "gelu":  # the GEMM's epilogue has these
            fused = Activation("silu" if activation == "silu" else "gelu_tanh")
            self._linear = linear(context, weights, bias=bias, gated=True, activation=fused)
            return
        self._linear = linear(context, weights, bias=bias)
        size = weights[0].wanted_shape[0]
        spec = EncoderGeluSpec(size=size, dtype=context.dtype, tanh=activation != "gelu", gated=gated)
        self._gelu = _Gelu(context, spec, [])

    def __call__(self, x: Tensor) -> Tensor:
        x = self._linear(x)
        return self._gelu.kernel(x) if self._gelu else x


class Projector:
    """The two-layer MLP from a tower's merged patches to the text model's width. Every rank holds it whole."""

    def __init__(
        self,
        context: Context,
        names: Sequence[str],
        sizes: tuple[int, int, int],
        activation: GeluName = "gelu",
        *,
        bias: bool = True,
    ) -> None:
        inputs, inner, outputs = sizes
        self._first = Activated(context, [Stored(f"{names[0]}.weight", (inner, inputs))], activation, bias=bias)
        self._second = linear(context, [Stored(f"{names[1]}.weight", (outputs, inner))], bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._second(self._first(x))
