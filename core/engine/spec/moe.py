"""A mixture of experts: routing, and each token's gated MLPs."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import msgspec
import torch
from torch import Tensor

from engine.spec.activation import SWIGLU, Activation
from engine.spec.kernel import Kernel, Norm, Spec, dtype_name
from engine.spec.weights import DENSE, Matrix, WeightFormat


class Routing(msgspec.Struct, frozen=True, kw_only=True):
    """How router logits become `top_k` experts and their weights, in fp32."""

    last_base_field: ClassVar[str] = "scale"
    top_k: int
    scoring: Literal["softmax", "sigmoid", "sqrtsoftplus"] = "softmax"
    bias: bool = False
    """A bias is added to the scores for choosing experts, but not for weighting them."""
    groups: int = 1
    top_groups: int = 1
    """Experts come from the best groups only. A group scores the sum of its two best experts."""
    renormalize: bool = True
    scale: float = 1.0
    logit_bias: bool = False
    """A feature: the router is a linear layer with a bias, which is added before the scoring."""
    expert_scales: bool = False
    """A feature: each chosen expert's weight is multiplied, last, by a scale of that expert's own."""
    hashed: bool = False
    """A feature: hash routing. A table gives each token id its experts, and the scores only weight them."""
    new_scoring: str = ""
    """A feature, which is set for you: `scoring`, unless that is softmax or sigmoid."""

    def __post_init__(self) -> None:
        known_to_all = self.scoring in ("softmax", "sigmoid")
        msgspec.structs.force_setattr(self, "new_scoring", "" if known_to_all else self.scoring)


class MoeSpec(Spec, frozen=True, kw_only=True):
    """out += Σ weight × down(silu(gate(x)) × up(x)) over each token's experts, after x is normalised."""

    last_base_field: ClassVar[str | None] = "held"
    hidden_size: int
    expert_size: int
    experts: int
    routing: Routing
    norm: Norm
    dtype: torch.dtype
    residual_dtype: torch.dtype
    """The dtype of x and of out."""
    gate_up_format: WeightFormat = DENSE
    down_format: WeightFormat = DENSE
    shared: bool = False
    """One more expert follows the routed ones. Every token uses it, with weight 1."""
    shared_gate: bool = False
    """The router has one more row, whose sigmoid is the shared expert's weight."""
    held: tuple[int, int] | None = None
    """With expert parallelism: the first and the number of this rank's experts. The others add nothing here."""
    activation: Activation = SWIGLU
    """A feature: what takes the place of silu(gate) × up."""
    expert_bias: bool = False
    """A feature: the experts' projections have biases."""
    router_norm: bool = False
    """A feature: the router's input is normalised with a weight of its own."""
    skip_norm: bool = False
    """A feature: x is read as it is, and has `dtype`. Neither `norm` nor its weight is used."""

    @property
    def own(self) -> range:
        """The experts whose weights the kernel is given."""
        first, count = self.held or (0, self.experts + self.shared)
        return range(first, first + count)

    @property
    def token_bytes(self) -> int:
        return (self.routing.top_k + self.shared) * max(
            self.hidden_size * self.residual_dtype.itemsize, 2 * self.expert_size * self.dtype.itemsize
        )

    def describe(self) -> str:
        stored = dtype_name(self.dtype) if self.down_format == DENSE else self.down_format.describe()
        shared = " and one shared" if self.shared else f", {len(self.own)} of them here" if self.held else ""
        hashed = " hashed" if self.routing.hashed else ""
        return f"{self.routing.top_k} of {self.experts}{hashed} experts{shared}, {self.expert_size} wide, {stored}"


@dataclass(frozen=True, slots=True)
class MoeWeights:
    """One layer's weights, before packing."""

    norm: Tensor
    """[hidden_size], fp32."""
    router: Tensor
    """[experts + shared_gate, hidden_size], in `dtype`."""
    gate_up: Matrix
    """[own experts, 2 × expert_size, hidden_size], gate rows first."""
    down: Matrix
    """[own experts, hidden_size, expert_size]"""
    router_bias: Tensor | None = None
    """[experts], fp32, like the next two."""
    logit_bias: Tensor | None = None
    expert_scales: Tensor | None = None
    router_norm: Tensor | None = None
    """[hidden_size], fp32."""
    gate_up_bias: Tensor | None = None
    """[own experts, 2 × expert_size], in `dtype`."""
    down_bias: Tensor | None = None
    """[own experts, hidden_size], in `dtype`."""
    token_experts: Tensor | None = None
    """[vocabulary, top_k] in int32, for `Routing.hashed`. A row may name an expert twice."""


class MoeKernel(Kernel[MoeSpec], ABC):
    """The router and the experts of one layer.

    For `Routing.hashed`, `__call__` also gets the keyword `token_ids`: [tokens] in int32.
    """

    skips_padding: bool = False
    """Whether `__call__` takes the keyword `positions`: None, or [tokens] in int32, negative for padding tokens.

    It routes those to no expert, and leaves their rows of `out` as they are.
    """

    def pack(self, weights: MoeWeights) -> Any:
        """Rearranges one layer's weights, once, into whatever `__call__` wants. Quantized ones may be overwritten."""
        return weights

    @abstractmethod
    def __call__(self, x: Tensor, packed: Any, out: Tensor) -> None:
        """Adds the experts' result for x to out. Both are [tokens, hidden_size], and may be the same tensor."""
