"""Residuals of several streams: what a sublayer reads from them, and how its update is added to them.

The streams are one contiguous tensor of [tokens, streams × hidden_size]. Each operation first adds the update of the
sublayer before it, so that the streams are read once for both.
"""

from engine_ops.streams.gated import StreamGateOp, StreamNormOp
from engine_ops.streams.sinkhorn import HyperConnectionOp

OPS = [HyperConnectionOp(), StreamNormOp(), StreamGateOp()]
