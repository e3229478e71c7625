"""The operations of an encoder, such as a vision tower: non-causal attention, add-and-norm, GELU and pooling."""

from engine_ops.encoder.attention import EncoderAttentionOp, EncoderAttentionSpec, Sequences
from engine_ops.encoder.gelu import EncoderGeluSpec, GeluOp
from engine_ops.encoder.norm import AddNormOp, AddNormSpec, AddNormWeights
from engine_ops.encoder.pool import EncoderPoolSpec, PoolOp

__all__ = [
    "OPS",
    "AddNormSpec",
    "AddNormWeights",
    "EncoderAttentionSpec",
    "EncoderGeluSpec",
    "EncoderPoolSpec",
    "Sequences",
]

OPS = [EncoderAttentionOp(), AddNormOp(), GeluOp(), PoolOp()]
