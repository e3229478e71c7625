"""What the gated delta rule's kernels share. x is [tokens, width] and out is [tokens, value_heads, value_size].

A slot of `states` has three parts:

- The recurrent state S, as [value_heads, key_size, value_size].
- The conv state: the convolution's recent inputs, as [conv_len, conv_dim]. It is a ring buffer indexed by position. A
  step writes only entries that it does not read, so programs that share a key head cannot disturb each other, and a
  rejected draft token's entry is simply overwritten.
- The pending updates of draft tokens, as [value_heads, drafts, key_size + value_size + decays]: each one's k, its delta
  and its decay, which is all that S needs once the token is accepted.

With a decay per channel, `expand_gates` first makes z, and the logs of the decays as [tokens, value_heads, key_size].
The kernels get those as `z` and `log_decays`, which are otherwise None.
"""

import triton
import triton.language as tl

from engine_kernels.gemm.triton_elementwise import softplus


@triton.jit
def causal_conv(
    tokens: tl.tensor,
    in_row: tl.tensor,
    positions: tl.tensor,
    conv_state: tl.tensor,
    conv_weight: tl.tensor,
    channels: tl.tensor,
    real: tl.tensor,
    SHAPE: tl.constexpr,
    READS_STATE: tl.constexpr,
) -> tl.tensor:
    """SiLU of the causal convolution. A token has `in_row` tokens before it in x; the rest are in `conv_state`."""
    newest = conv_weight + (SHAPE.conv_kernel - 1) * SHAPE.conv_dim + channels
    acc = tl.load(tokens + channels, real, 0).to(tl.float32) * tl.load(newest)
    for back in tl.static_range(1, SHAPE.conv_kernel):
        inputs = tl.load(tokens - back * SHAPE.width + channels, real & (in_row >= back), 0).to(tl.float32)
        if READS_STATE:
            entry = conv_state + (positions + SHAPE.conv_len - back) % SHAPE.conv_len * SHAPE.conv_dim
            inputs += tl.load(entry + channels, real & (in_row < back) & (positions >= back), 0)
        acc += inputs * tl.load(newest - back * SHAPE.conv_dim)
    return acc * tl.sigmoid(acc)


@triton.jit
def load_gates(
    tokens: tl.tensor, head: tl.tensor, real: tl.tensor, a_log: tl.tensor, dt_bias: tl.tensor, SHAPE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A head's β, and the log of its decay. Both are 0 for tokens that are not real, which then change nothing."""
    b_pointers = tokens + (SHAPE.width - 2 * SHAPE.value_heads) + head
    rate = softplus(tl.load(b_pointers + SHAPE.value_heads, real, 0).to(tl.float32) + tl.load(dt_bias + head))
    beta = tl.sigmoid(tl.load(b_pointers, real, 0).to(tl.float32))
    return tl.where(real, beta, 0), tl.where(real, -tl.exp(tl.load(a_log + head)) * rate, 0)


@triton.jit
def load_beta(tokens: tl.tensor, head: tl.tensor, real: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """A head's β, with a decay per channel. It is 0 for tokens that are not real."""
    b = tl.load(tokens + (SHAPE.width - SHAPE.value_heads) + head, real, 0)
    return tl.where(real, tl.sigmoid(b.to(tl.float32)), 0)


@triton.jit
def find_z(x: tl.tensor, z: tl.tensor, token: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """Where a token's z starts."""
    if z is None:
        return x + token * SHAPE.width + SHAPE.conv_dim
    else:
        return z + token * (SHAPE.value_heads * SHAPE.value_size)


@triton.jit
def norm_and_gate(results: tl.tensor, z: tl.tensor, norm_weight: tl.tensor, SHAPE: tl.constexpr) -> tl.tensor:
    """rms_norm(results) × silu(z) or sigmoid(z), for [heads, value_block]."""
    z = z.to(tl.float32)
    rstd = tl.rsqrt(tl.sum(results * results, 1, keep_dims=True) / SHAPE.value_size + SHAPE.epsilon)
    normed = results * rstd * norm_weight
    if not SHAPE.sigmoid_gate:
        normed *= z
    return normed * tl.sigmoid(z)
