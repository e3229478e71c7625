"""The encoder operations' references and Triton kernels, against float64."""

import math
from itertools import pairwise

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from engine import testing
from engine.layers import Config, Context, Parallel
from engine.plugin import Norm, require_close
from engine_ops.encoder import AddNormSpec, AddNormWeights, EncoderAttentionSpec, EncoderGeluSpec, Sequences
from engine_ops.encoder import attention as attention_op
from engine_ops.encoder import norm as norm_op
from support import towers
from support.matrix import in_ci
from support.memory import LiveTensors
from support.plugins import DEVICE, FAMILIES, ON_GPU, family, target_for

BOTH = ["reference", "cdna3"]


def kernel_for(name, spec):
    if name == "reference":
        return towers.registry().op_for(spec).reference(spec, None)
    return family(name).engine_kernel_for_models(target_for(name), spec, None)


def rms_norm(x, epsilon):
    return x / (x.square().mean(-1, keepdim=True) + epsilon).sqrt()


def plain_attention(spec, qkv, bounds, angles, head_norm):
    q, k, v = qkv.double().view(len(qkv), 3, spec.heads, -1).unbind(1)
    if spec.head_norm:
        q, k, v = (
            rms_norm(x, spec.head_norm.epsilon) * gain for x, gain in zip((q, k, v), (*head_norm, 1), strict=True)
        )
    if stride := spec.rope_stride:
        firsts = [index for index in range(spec.head_size) if index // stride % 2 == 0]
        seconds = [index + stride for index in firsts]
        for x in (q, k):
            turned = torch.complex(x[..., firsts], x[..., seconds]) * torch.exp(1j * angles.double())[:, None]
            x[..., firsts], x[..., seconds] = turned.real, turned.imag
    parts = []
    for start, end in pairwise(bounds):
        weights = (torch.einsum("qhd,khd->hqk", q[start:end], k[start:end]) * spec.scale).softmax(-1)
        parts.append(torch.einsum("hqk,khd->qhd", weights, v[start:end]))
    return torch.cat(parts).flatten(1)


def assert_attends(name, lengths, dtype, heads, size, stride, normed):
    torch.manual_seed(0)
    norm = Norm(0.5) if normed else None
    spec = EncoderAttentionSpec(
        heads=heads, head_size=size, dtype=dtype, scale=2 * size**-0.5, rope_stride=stride, head_norm=norm
    )
    sequences = Sequences.of(lengths, DEVICE)
    qkv = torch.randn(sum(lengths), 3 * spec.width, device=DEVICE).to(dtype)
    angles = 3 * torch.randn(len(qkv), size // 2, device=DEVICE)
    head_norm = 1 + 0.3 * torch.randn(2, size, device=DEVICE) if normed else None
    expected = plain_attention(spec, qkv, sequences.bounds, angles, head_norm)
    rope = torch.cat([angles.cos(), angles.sin()], dim=1) if stride else None
    require_close("result", kernel_for(name, spec)(qkv, sequences, rope, head_norm), expected.to(dtype), dtype)


# Heads, their size, RoPE's stride, and whether they have a norm.
HEADS = [(2, 64, 32, False), (2, 72, 1, False), (1, 104, 0, False), (3, 24, 6, True), (1, 12, 0, True)]


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_attention(name, heads):
    assert_attends(name, [131, 1, 0, 64] if heads[1] == 72 else [5, 20], torch.float16, *heads)


@pytest.mark.parametrize("name", FAMILIES if ON_GPU else in_ci(FAMILIES))
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32], ids=str)
def test_attention_on_every_family(name, dtype):
    for heads in HEADS if ON_GPU else HEADS[1:2]:
        assert_attends(name, [4096, 1, 1333] if ON_GPU else [131, 1], dtype, *heads)


def test_the_reference_takes_the_queries_in_runs(monkeypatch):
    monkeypatch.setattr(attention_op, "_MOST_SCORES", 200)
    assert_attends("reference", [31, 250], torch.float32, *HEADS[3])


def test_the_references_memory_is_linear():
    tokens = 6000
    spec = EncoderAttentionSpec(heads=1, head_size=8, dtype=torch.float32, scale=1)
    qkv, kernel = torch.randn(tokens, 24), kernel_for("reference", spec)
    with sdpa_kernel(SDPBackend.MATH), LiveTensors() as live:  # the back end that holds all the scores that it is given
        kernel(qkv, Sequences.equal(1, tokens, qkv.device), None, None)
    assert live.peak <= kernel.workspace_bytes + 2 * qkv.nbytes < 4 * tokens**2 / 2


@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("size", "kind", "scale", "post_norm"),
    [(1152, "layer", 64, False), (72, "layer", None, False), (200, "rms", 1, True), (1024, "rms", None, False)],
)
def test_add_and_norm(monkeypatch, name, dtype, size, kind, scale, post_norm):
    torch.manual_seed(0)
    monkeypatch.setattr(norm_op, "_MOST_ELEMENTS", 2 * size)
    wide = torch.float32 if dtype == torch.float16 else dtype
    adding = {"update_dtype": dtype, "update_scale": scale} if scale else {}
    norms = {"kind": kind, "epsilon": 0.5, "post_norm": Norm(4.0) if post_norm else None}
    spec = AddNormSpec(size=size, dtype=dtype, residual_dtype=wide, **norms, **adding)
    sizes = torch.tensor([[0.01], [1], [1e5]], device=DEVICE)  # the last is beyond fp16
    residual = ((torch.randn(3, size, device=DEVICE) + 2) * sizes).to(wide)
    update = (torch.randn(3, size, device=DEVICE) * sizes / 64).to(dtype) if scale else None
    weight, bias, post = (1 + 0.3 * torch.randn(size, device=DEVICE) for _ in range(3))
    total = residual.double()
    if scale:
        total += rms_norm(update.double() * scale, 4.0) * post if post_norm else update.double() * scale
    if kind == "layer":
        expected = rms_norm(total - total.mean(1, keepdim=True), 0.5) * weight + bias
    else:
        expected = rms_norm(total, 0.5) * weight

    weights = AddNormWeights(weight, bias if kind == "layer" else None, post if post_norm else None)
    got = kernel_for(name, spec)(residual, update, weights)

    require_close("result", got, expected.to(dtype), dtype)
    require_close("residual", residual, total.to(wide), wide)


@pytest.mark.filterwarnings("ignore:overflow encountered in exp")  # x / (1 + inf) is the right 0
@pytest.mark.parametrize("name", BOTH)
@pytest.mark.parametrize(("tanh", "gated"), [(False, False), (True, False), (False, True)])
def test_gelu(name, tanh, gated):
    """In fp32, where the two forms are far enough apart to tell."""
    x = torch.linspace(-12, 12, 2 * 1100, device=DEVICE).view(2, -1)
    ups = torch.linspace(1, -1, 2 * 1100, device=DEVICE).view(2, -1)
    wide = x.double()
    sign = (math.sqrt(2 / math.pi) * (wide + 0.044715 * wide**3)).tanh() if tanh else (wide / math.sqrt(2)).erf()
    expected = wide * (1 + sign) / 2 * (ups if gated else 1)
    kernel = kernel_for(name, EncoderGeluSpec(size=1100, dtype=torch.float32, tanh=tanh, gated=gated))
    torch.testing.assert_close(kernel(torch.cat([x, ups], 1) if gated else x), expected.float(), atol=1e-5, rtol=0)


def published_cases(name, ranks, kinds=object):
    """The specs of the published towers, on the last of so many ranks."""
    dtype = family(name).family.dtypes[0]
    specs = {}
    for config, settings in towers.PUBLISHED.values():
        context = Context(dtype, dtype, 16, parallel=Parallel(ranks - 1, ranks))
        towers.vision_of(config).tower(Config(config), context, towers.make_processor(config, settings))
        specs |= dict.fromkeys(layer.spec for layer in context.layers if layer.spec and isinstance(layer.spec, kinds))
    return [testing.Case(spec.describe(), spec) for spec in specs]


def assert_all_pass(name, level, cases):
    outcomes = testing.examine(name, [level], cases)
    assert outcomes
    assert [each for each in outcomes if each.result != "passed"] == []


@pytest.mark.usefixtures("one_core")
def test_a_head_in_two_parts_compiles_without_scratch():
    spec = EncoderAttentionSpec(heads=16, head_size=72, dtype=torch.bfloat16, scale=0.1, rope_stride=36)
    assert_all_pass("cdna3", "compiled", [testing.Case("Qwen's attention", spec)])


@pytest.mark.matrix
@pytest.mark.parametrize("name", FAMILIES)
def test_the_published_sizes_compile_without_scratch(name):
    assert_all_pass(name, "compiled", published_cases(name, 1, (EncoderAttentionSpec, AddNormSpec, EncoderGeluSpec)))


@pytest.mark.gpu
@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("name", FAMILIES)
def test_the_published_sizes_run(name, ranks):
    assert_all_pass(name, "run", published_cases(name, ranks))
