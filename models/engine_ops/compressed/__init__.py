"""DeepSeek-V4's attention: over a sliding window, and over entries that each stand for a run of earlier tokens."""

from engine_ops.compressed.attention import CompressedAttentionSpec, CompressedAttentionWeights
from engine_ops.compressed.compressor import CompressorSpec, CompressorWeights
from engine_ops.compressed.entries import Entries, EntryCaches
from engine_ops.compressed.ops import CompressedAttentionOp, CompressorOp

__all__ = [
    "CompressedAttentionSpec",
    "CompressedAttentionWeights",
    "CompressorSpec",
    "CompressorWeights",
    "Entries",
    "EntryCaches",
]

OPS = [CompressorOp(), CompressedAttentionOp()]
