"""The reference is the oracle here; the model tests hold it to transformers."""

import pytest
import torch

from engine.model.ops.batches import make_batch
from engine.model.ops.gdn import compare_delta_drafts, compare_delta_rule, delta_weights
from engine.model.reference.gdn import DeltaRule
from engine.plugin import ChannelDecay, DeltaRuleSpec, DeltaRuleWeights, Norm, Random, Span, require_close
from support.matrix import in_ci
from support.plugins import DEVICE, HALVES, KERNEL_FAMILIES, family, target_for


def make(name, dtype=torch.float16, *, key_heads=1, value_heads=2, key=32, value=16, taps=4, drafts=0, **features):
    spec = DeltaRuleSpec(
        key_heads=key_heads,
        value_heads=value_heads,
        key_size=key,
        value_size=value,
        taps=taps,
        norm=Norm(1e-6),
        dtype=dtype,
        drafts=drafts,
        **features,
    )
    return family(name).engine_attention(target_for(name), spec, None)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", KERNEL_FAMILIES)
def test_chunks_and_steps_hand_over_the_state(name, dtype):
    compare_delta_rule(make(name, dtype, key=128, value=128), [(65, 1, 0), (1, 2, 1), (1, 1, 1), (3, 17, 1)], DEVICE)


@pytest.mark.parametrize(
    "shape", [{"key_heads": 3, "value_heads": 3, "key": 24, "value": 40}, {"value_heads": 3, "taps": 2}, {"taps": 1}]
)
def test_other_shapes(shape):
    compare_delta_rule(make("cdna3", **shape), [(15, 1), (1, 1), (16, 2), (1, 1)], DEVICE)


def test_captured_prefill_with_fewer_programs_than_rows_and_chunks(monkeypatch):
    kernel = make("cdna3")
    monkeypatch.setattr(kernel, "_grid", lambda batch, tiles, max_items: (tiles, min(max_items, 2)))
    steps = [(1, 70, 3, 9), (1, 1, 1, 20), (1, 1, 1, 1), (0, 2, 0, 0), (1, 1, 1, 1)]
    compare_delta_rule(kernel, steps, DEVICE, captured=True)


def test_fp32():
    compare_delta_rule(make("hopper", torch.float32), [(130, 2), (1, 1)], DEVICE)


@pytest.mark.parametrize("dtype", HALVES)
def test_one_token_repeated_without_decay(dtype):
    """Equal keys at full strength make the powers of a chunk's matrix huge, though its inverse is small."""
    kernel, random = make("hopper", dtype), Random(DEVICE)
    x = random(1, kernel.spec.width, dtype=dtype).repeat(128, 1)
    x[:, -4:-2] = 20
    weights = DeltaRuleWeights(random(4, kernel.spec.channels), random(2, mean=-20), random(2), random.norm_weight(16))
    batch = make_batch([Span(0, 0, 128)], 16, DEVICE)
    got, expected = (each(x, weights, each.allocate(1, DEVICE), batch) for each in (kernel, DeltaRule(kernel.spec)))
    require_close("result", got[None], expected[None], dtype)


def test_offsets_past_32_bits():
    kernel, random = make("cdna3"), Random(DEVICE)
    slots = 2**31 // kernel.allocate(1, DEVICE).numel() + 2
    states, x = kernel.allocate(slots, DEVICE), random(6, kernel.spec.width, dtype=torch.float16)
    weights = DeltaRuleWeights(random(4, kernel.spec.channels), random(2), random(2), random.norm_weight(16))

    def run(req_index, first, count):
        batch = make_batch([Span(0, first, count)], 16, DEVICE)
        batch.req_indices.fill_(req_index)
        return kernel(x[first : first + count].clone(), weights, states, batch)

    assert torch.equal(*(torch.cat([run(req_index, 0, 5), run(req_index, 5, 1)]) for req_index in (0, slots - 1)))


@pytest.mark.parametrize(
    "shape", [{"key": 128, "value": 128, "drafts": 3}, {"taps": 1, "drafts": 1}, {"taps": 2, "drafts": 5}]
)
def test_drafts_roll_back(shape):
    compare_delta_drafts(make("hopper", **shape), DEVICE)


def make_kda(name, dtype=torch.float16, floor=-5.0, **shape):
    return make(name, dtype, output_gate="sigmoid", channel_decay=ChannelDecay(40, floor), **shape)


@pytest.mark.parametrize(
    ("name", "dtype", "floor"),
    in_ci(
        [("cdna3", torch.float32, -5.0), ("rdna3", torch.float16, None), ("hopper", torch.bfloat16, -5.0)],
        ("cdna3", torch.float32, -5.0),
    ),
)
def test_a_decay_per_channel(name, dtype, floor):
    kernel = make_kda(name, dtype, floor, key=72, value=24)
    compare_delta_rule(kernel, [(67, 1), (1, 2), (1, 1)], DEVICE, captured=True)


def test_a_decay_per_channel_rolls_drafts_back():
    compare_delta_drafts(make_kda("hopper", value_heads=1, drafts=2), DEVICE)


@pytest.mark.parametrize(("floor", "bias"), [(-5.0, 20), (None, 30)])
def test_channels_that_forget_at_once_beside_ones_that_never_do(floor, bias):
    """Over a chunk, the inverse of such a decay is far beyond fp32."""
    kernel, random = make_kda("cdna3", floor=floor, value_heads=1), Random(DEVICE)
    weights = delta_weights(kernel.spec, random)
    weights.bias[::2], weights.bias[1::2] = bias, -20
    x, batch = random(80, kernel.spec.width, dtype=torch.float16), make_batch([Span(0, 0, 80)], 16, DEVICE)
    got, expected = (each(x, weights, each.allocate(1, DEVICE), batch) for each in (kernel, DeltaRule(kernel.spec)))
    require_close("result", got[None], expected[None], torch.float16)
