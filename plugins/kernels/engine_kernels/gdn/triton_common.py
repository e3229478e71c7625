"""What the gated delta rule's kernels share. x is [tokens, width] and out [tokens, value_heads, value].

A slot of `states` holds S as [value_heads, key, value], then the convolution's recent inputs as [lines, channels].
Those are a ring, indexed by position: a step writes only lines that it does not read, so programs that share
a key head cannot disturb each other, and a rejected draft's line is simply written again. Last come the notes on
drafts, [value_heads, drafts, key + value + 1]: each one's k, its update and its decay, which is all that S needs.
"""

import triton
import triton.language as tl


@triton.jit
def convolved(
    tokens: tl.tensor,
    earlier: tl.tensor,
    positions: tl.tensor,
    ring: tl.tensor,
    weight: tl.tensor,
    channels: tl.tensor,
    real: tl.tensor,
    SHAPE: tl.constexpr,
    NEAR_START: tl.constexpr,
) -> tl.tensor:
    """SiLU of the convolution. A token has `earlier` ones of its row in x; what came before is in the ring."""
    total = tl.load(tokens + channels, real, 0).to(tl.float32) * tl.load(
        weight + (SHAPE.taps - 1) * SHAPE.channels + channels
    )
    for back in tl.static_range(1, SHAPE.taps):
        inputs = tl.load(tokens - back * SHAPE.width + channels, real & (earlier >= back), 0).to(tl.float32)
        if NEAR_START:
            line = (positions + SHAPE.lines - back) % SHAPE.lines
            inputs += tl.load(ring + line * SHAPE.channels + channels, real & (earlier < back) & (positions >= back), 0)
        total += inputs * tl.load(weight + (SHAPE.taps - 1 - back) * SHAPE.channels + channels)
    return total * tl.sigmoid(total)


@triton.jit
def head_gates(
    tokens: tl.tensor, head: tl.tensor, real: tl.tensor, log_rate: tl.tensor, bias: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """β, and the log of the decay. Tokens that are not real change nothing."""
    own = tokens + (SHAPE.width - 2 * SHAPE.value_heads) + head
    a = tl.load(own + SHAPE.value_heads, real, 0).to(tl.float32) + tl.load(bias + head)
    small = tl.exp(-tl.abs(a))
    softplus = tl.maximum(a, 0) + tl.where(small < 1e-2, small * (1 - small * (1 / 2 - small / 3)), tl.log(1 + small))
    strength = tl.sigmoid(tl.load(own, real, 0).to(tl.float32))
    return tl.where(real, strength, 0), tl.where(real, -tl.exp(tl.load(log_rate + head)) * softplus, 0)


@triton.jit
def normed_and_gated(results: tl.tensor, z: tl.tensor, gains: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    z = z.to(tl.float32)
    scale = tl.rsqrt(tl.sum(results * results, 1, keep_dims=True) / SHAPE.value_size + SHAPE.epsilon)
    return results * scale * gains * z * tl.sigmoid(z)
