"""The built-in operations. Each pairs a spec with its reference, its example inputs and the kit's cases."""

from typing import Any

from engine.model.ops.attention import PagedAttentionOp
from engine.model.ops.exchange import CombineOp, DispatchOp
from engine.model.ops.gdn import DeltaRuleOp
from engine.model.ops.linear import LinearOp
from engine.model.ops.lora import LoraOp
from engine.model.ops.mla import LatentAttentionOp
from engine.model.ops.moe import MoeOp
from engine.model.ops.reduce import ReduceOp
from engine.model.ops.sampling import SamplingOp
from engine.spec.op import Op

OPS: list[Op[Any]] = [
    LinearOp(),
    MoeOp(),
    PagedAttentionOp(),
    LatentAttentionOp(),
    DeltaRuleOp(),
    ReduceOp(),
    DispatchOp(),
    CombineOp(),
    SamplingOp(),
    LoraOp(),
]
