"""The references are the oracle here; the model tests hold them to transformers."""

import pytest
import torch

from engine.plugin import Norm
from engine_ops.ngram.lookup import NgramLookupOp, NgramLookupSpec
from engine_ops.ngram.mix import NgramMixOp, NgramMixSpec
from engine_ops.streams.gated import StreamGateOp, StreamGateSpec, StreamNormOp, StreamNormSpec
from engine_ops.streams.sinkhorn import HyperConnectionOp, HyperConnectionSpec
from support.plugins import DEVICE, SLOW_ON_CPU, family, target_for

NORM = Norm(1e-6)


def make(spec, name="cdna3"):
    return family(name).engine_kernel_for_models(target_for(name), spec, None)


def dtypes(dtype):
    return {"dtype": dtype, "residual_dtype": torch.float32 if dtype == torch.float16 else dtype}


def hyper_connection(dtype, **fields):
    usual = {"streams": 4, "hidden_size": 136, "adds_update": True, "reads": "sublayer", "norm": NORM, "epsilon": 1e-6}
    return HyperConnectionSpec(**dtypes(dtype), mix_norm=NORM, iterations=20, **usual | fields)


@pytest.mark.parametrize(
    ("dtype", "fields"),
    [
        (torch.float32, {}),
        (torch.bfloat16, {"adds_update": False}),
        (torch.float16, {"streams": 3, "epsilon": 0.0, "norm": None}),
        (torch.float32, {"streams": 2, "epsilon": 0.05}),
        (torch.float32, {"reads": "weighted", "norm": None}),
        (torch.float32, {"reads": "mean", "norm": None}),
        (torch.bfloat16, {"reads": "nothing", "norm": None}),
    ],
)
def test_hyper_connection(dtype, fields):
    HyperConnectionOp().compare(make(hyper_connection(dtype, **fields)), 2, (), DEVICE)


def test_hyper_connection_with_several_tiles_of_tokens_and_several_blocks_to_a_split(monkeypatch):
    kernel = make(hyper_connection(torch.float32, streams=2))
    monkeypatch.setattr(kernel, "_blocks_per_split", lambda *_: 3)
    HyperConnectionOp().compare(kernel, 33, (), DEVICE)


@pytest.mark.parametrize("tokens", [1, pytest.param(65, marks=SLOW_ON_CPU)])
def test_hyper_connection_with_many_splits(tokens):
    HyperConnectionOp().compare(make(hyper_connection(torch.float32, streams=2, hidden_size=330)), tokens, (), DEVICE)


@pytest.mark.parametrize(
    ("dtype", "streams", "adds_update", "norm"),
    [(torch.float32, 3, True, NORM), (torch.bfloat16, 4, False, NORM), (torch.float16, 4, True, None)],
)
def test_stream_norm(dtype, streams, adds_update, norm):
    spec = StreamNormSpec(**dtypes(dtype), streams=streams, hidden_size=40, rank=6, adds_update=adds_update, norm=norm)
    StreamNormOp().compare(make(spec), 3, (), DEVICE)


@pytest.mark.parametrize(("dtype", "streams", "tokens"), [(torch.float32, 3, 17), (torch.bfloat16, 4, 70)])
def test_stream_gate(dtype, streams, tokens):
    spec = StreamGateSpec(streams=streams, hidden_size=40, rank=50, logits=50 + streams, dtype=dtype)
    StreamGateOp().compare(make(spec), tokens, (), DEVICE)


@pytest.mark.parametrize(
    ("dtype", "order", "fp8", "drafts"), [(torch.float32, 4, False, 0), (torch.bfloat16, 3, True, 3)]
)
def test_ngram_lookup(dtype, order, fp8, drafts):
    spec = NgramLookupSpec(
        order=order, heads_per_order=3, head_size=48, boundary=0, fp8=fp8, dtype=dtype, drafts=drafts
    )
    NgramLookupOp().compare(make(spec), 1, (), DEVICE)


@pytest.mark.parametrize(("dtype", "taps", "drafts"), [(torch.float32, 3, 2), (torch.float16, 1, 0)])
def test_ngram_mix(dtype, taps, drafts):
    spec = NgramMixSpec(**dtypes(dtype), streams=2, hidden_size=40, taps=taps, dilation=2, norm=NORM, drafts=drafts)
    NgramMixOp().compare(make(spec), 1, (), DEVICE)
