"""The loader against safetensors' own: every kind of shard, through few and small buffers."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from engine import EngineError
from engine.config.options import parse_options
from engine.config.parallel import RankInfo
from engine.model.checkpoint import transfer
from engine.model.checkpoint.readers import DummyReader, FileReader
from engine.model.checkpoint.source import Source
from engine.model.checkpoint.stored import Stored
from engine.model.quantization import source
from engine.model.quantization.settings import Quantization
from engine.model.reference.weights import dequantize
from engine.worker import startup
from engine.worker.loading import load_weights
from support import published
from support.checkpoints import write_checkpoint
from support.servers import run_engine
from support.tiny import _block_fp8, _experts_int4, _tensor_fp8

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PREFIX = "language_model.model.layers.1.mlp.experts"
EXPERTS, HIDDEN, WIDTH = 7, 256, 384


def open_file(folder, tensors, device="cpu"):
    save_file(tensors, folder / "weights.safetensors", {"shape": "not a tensor"})
    return FileReader([folder / "weights.safetensors"], torch.device(device), 0)


def assert_same(found, expected):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
    assert torch.equal(*(each.cpu().contiguous().view(-1).view(torch.uint8) for each in (found, expected)))


@pytest.fixture
def small_buffers(monkeypatch):
    for name, value in (("_BUFFERS", 3), ("_BUFFER_BYTES", 1000), ("_SMALLEST_CHUNK", 100)):
        monkeypatch.setattr(transfer, name, value)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e4m3fn, torch.int32])
def test_every_kind_of_shard(device, dtype, tmp_path, small_buffers):
    shapes = {"a": (97, 61), "b": (97, 61), "stack": (3, 40, 50), "conv": (90, 5, 4), "vector": (999,), "scalar": ()}
    tensors = {name: (torch.randn(shape) * 50).to(dtype) for name, shape in shapes.items()}
    reader = open_file(tmp_path, tensors, device)
    for rows in (None, range(5, 33), range(7, 8), range(9, 9)):
        for columns in (None, range(1, 4), range(2, 2)):
            cut = tuple(slice(None) if span is None else slice(span.start, span.stop) for span in (rows, columns))
            for name in ("a", "conv"):
                assert_same(reader.fetch(Stored(name, shapes[name], rows, columns)), tensors[name][cut])
            both = reader.fetch_stacked([Stored(name, shapes[name], rows, columns) for name in "ba"])
            assert_same(both[0], tensors["b"][cut])
            assert_same(both[1], tensors["a"][cut])
            experts = reader.fetch_stacked([Stored("stack", shapes["stack"], rows, columns, e) for e in (1, 2)])
            assert_same(experts, tensors["stack"][1:, *cut])
        assert_same(reader.fetch(Stored("vector", (999,), rows)), tensors["vector"][cut[0]])
    assert_same(reader.fetch(Stored("scalar", ())), tensors["scalar"])
    assert_same(reader.fetch(Stored("stack", (3,), expert=1, other_shapes=(shapes["stack"],))), tensors["stack"])


@pytest.mark.gpu
def test_buffers_are_pinned_and_not_reused_before_the_gpu_has_read_them(tmp_path):
    weight = torch.randint(2**31, (12_000, 4096), dtype=torch.int32)  # more than all the buffers
    reader = open_file(tmp_path, {"weight": weight}, "cuda")
    busy = torch.ones(8192, 8192, device="cuda")
    for columns in (range(4096), range(512, 1024)):
        for _ in range(5):
            busy @ busy
        found = reader.fetch(Stored("weight", tuple(weight.shape), None, columns))
        assert_same(found, weight[:, columns.start : columns.stop])
    assert all(buffer.is_pinned() for buffer, _ in reader._transfer._buffers)


def test_no_file_is_mapped_and_one_that_shrinks_is_named(tmp_path, small_buffers):
    reader, part = open_file(tmp_path, {"a": torch.ones(100, 100)}), Stored("a", (100, 100))
    reader.fetch(part)
    with open("/proc/self/maps") as maps:  # noqa: PTH123
        assert str(tmp_path) not in maps.read()
    os.truncate(tmp_path / "weights.safetensors", 9000)
    with pytest.raises(EngineError, match=r"weights\.safetensors was cut short"):
        reader.fetch(part)


FORMATS = {
    "dense": (lambda name, weight: None, None),
    "block_fp8": (_block_fp8, published.BLOCK_FP8),
    "tensor_fp8": (_tensor_fp8, published.TENSOR_FP8),
    "int4": (_experts_int4, published.EXPERTS_INT4),
}


def write_experts(form):
    """The tensors of a layer's experts, and their dequantized weights."""
    stored, plain = {}, {}
    for expert in range(EXPERTS):
        for projection, shape in (("gate", (WIDTH, HIDDEN)), ("up", (WIDTH, HIDDEN)), ("down", (HIDDEN, WIDTH))):
            name, weight = f"{PREFIX}.{expert}.{projection}_proj.weight", torch.randn(shape)
            own, plain[name] = FORMATS[form][0](name, weight) or ({name: weight}, weight)
            stored |= own
    return stored, plain


def assert_reads(reader, form, plain, kinds, rows=None, columns=None, dtype=torch.float32):
    parts = [Stored(name, tuple(weight.shape), rows, columns) for name, weight in plain.items() if kinds in name]
    own = source.MatrixSource(Quantization(FORMATS[form][1], reader.names), parts, dtype, experts=EXPERTS)
    assert (own.form.kind == "dense") == (form == "dense")
    with torch.inference_mode():
        matrix = own.read(reader).map(torch.Tensor.cpu)
    found = [dequantize(matrix.map(lambda each, e=e: each[e]), own.form, torch.float32) for e in range(EXPERTS)]
    expected = [plain[part.name][list(part.ranges[0])][:, list(part.ranges[1])] for part in parts]
    torch.testing.assert_close(torch.cat(found), torch.cat(expected).float(), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("form", FORMATS)
@pytest.mark.parametrize("own", [range(WIDTH), range(128, 256), range(96, 192)], ids=["whole", "third", "uneven"])
def test_experts_are_read_many_at_a_time(device, form, own, tmp_path, monkeypatch):
    stored, plain = write_experts(form)
    reader, copies, copy = open_file(tmp_path, stored, device), [], transfer.Transfer.copy
    monkeypatch.setattr(transfer.Transfer, "copy", lambda *given: (copies.append(len(given[1])), copy(*given)))
    monkeypatch.setattr(source, "_WEIGHTS_AT_ONCE", 4 * len(own) * HIDDEN)
    assert_reads(reader, form, {name: plain[name] for name in plain if "down" not in name}, "_proj", own)
    assert_reads(reader, form, plain, "down_proj", None, own)
    assert sorted(copies) == sorted([4, 3] * 3 * (1 if form == "dense" else 2))


def test_an_expert_that_is_stored_otherwise_is_read_alone(tmp_path):
    stored, plain = write_experts("dense")
    odd = f"{PREFIX}.3.down_proj.weight"
    stored[odd] = plain[odd] = plain[odd].bfloat16()
    assert_reads(open_file(tmp_path, stored), "dense", plain, "down_proj")


def test_an_expert_that_overflows_is_named(tmp_path):
    stored, plain = write_experts("dense")
    stored[f"{PREFIX}.3.down_proj.weight"][5, 5] = 1e6
    with pytest.raises(EngineError, match=r"experts\.3\.down_proj\.weight holds values too large"):
        assert_reads(open_file(tmp_path, stored), "dense", plain, "down_proj", dtype=torch.float16)


def test_eight_ranks_read_the_checkpoint_from_storage_once(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "limit_threads", lambda _: None)
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8, "vocab_size": 4096}
    path = write_checkpoint(tmp_path, "Qwen3", **sizes) / "model.safetensors"
    options = parse_options({"model": str(tmp_path), "device": "cpu", "tensor_parallel_size": 8})
    checkpoint = Source(options.model)
    plans = [
        startup._plan(options, checkpoint, RankInfo(rank=rank, local_rank=rank, local_ranks=8)) for rank in range(8)
    ]

    def load(plan):
        load_weights(plan, FileReader([path], torch.device("cpu"), plan.max_length))

    load(plans[0])  # so that the code is in memory
    with path.open("rb") as file:
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before = psutil.Process().io_counters().read_bytes
    with ThreadPoolExecutor(8) as ranks:
        list(ranks.map(load, plans))
    if not (read := psutil.Process().io_counters().read_bytes - before):
        pytest.skip("this file system counts no reads from storage")
    assert 0.9 < read / path.stat().st_size <= 1.1


def test_bench_reports_loading_speed(tiny):
    flags = ["--device", "cpu", "--dtype", "bfloat16", "--workload", "long", "--json"]
    load = json.loads(run_engine("bench", tiny, *flags).stdout)["load"]
    assert load["bytes"] == sum(tensor.nbytes for tensor in load_file(tiny / "model.safetensors").values())
    assert load["gb_per_second"] == pytest.approx(load["bytes"] / load["seconds"] / 1e9, rel=0.01)


def test_dummy_int4_weights_have_no_mean():
    """With one, all tokens go to the same experts, and `engine bench` shows a speed that no checkpoint has."""
    weight = Stored(f"{PREFIX}.0.up_proj.weight", (WIDTH, HIDDEN))
    own = source.MatrixSource(Quantization(FORMATS["int4"][1]), [weight], torch.bfloat16)
    assert (own.form.kind, own.form.zero_points) == ("int4", False)
    weights = dequantize(own.read(DummyReader(torch.device("cpu"), 0)), own.form, torch.float32)
    assert weights.mean().abs() < 0.02 * weights.std()
