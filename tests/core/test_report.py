"""`engine report`, on the CPU or on this machine's GPU."""

import json
import socket
import time

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from engine.cli.reporting import collectives, kernels, privacy
from engine.cli.reporting.run import write_report
from engine.planner.ranking import rank
from engine.platform.machine import cpu
from engine.platform.registry import Registry
from engine.plugin import Random
from engine.utils.errors import EngineError
from support.checking import run
from support.plugins import install


def make_report(folder, *flags, env=None):
    done = run("-m", "engine", "report", "--output", folder / "report.json", *flags, env=env)
    assert "Traceback" not in done.stderr, done.stderr
    return done, json.loads((folder / "report.json").read_text())


def assert_measured(report):
    peaks, *timed = report["kernels"]["rows"]
    assert {row["name"].split()[0] for row in timed} == {"linear", "moe", "GQA", "MLA", "delta", "sampling"}
    for row in timed:
        floors = row["megabytes"] / peaks["copy_gb_per_second"], row["gigaflops"] / peaks["gemm_tflops"]  # in ms
        assert row["share"] == pytest.approx(1000 * max(floors) / row["microseconds"], rel=0.003), row
    assert {row["collective"] for row in report["collectives"]["rows"]} == {"all_reduce", "all_gather"}
    assert report["benchmark"]["rows"][0]["results"]["first-token"]["tokens_per_second"] > 0


def test_on_the_cpu_and_without_secrets(tmp_path):
    private = {"VLLM_API_KEY": "sk-not-for-print", "VLLM_HOST_IP": "192.0.2.7", "TRITON_HOME": str(tmp_path / "ann")}
    private |= {"VLLM_RPC_HOST": "node7.example.org"}
    done, report = make_report(tmp_path, "--device", "cpu", "--quick", env=private | {"NCCL_P2P_DISABLE": "1"})
    assert (done.returncode, report["complete"], report["plugin"]) == (0, True, "reference"), done.stdout
    assert_measured(report)
    assert {row["ranks"] for row in report["collectives"]["rows"]} == {2}
    assert "NCCL_P2P_DISABLE=1" in report["doctor"]["Variables"]
    assert [value for value in private.values() if value in json.dumps(report)] == []


@pytest.mark.gpu
def test_on_the_gpu(tmp_path):
    done, report = make_report(tmp_path, "--quick")
    assert done.returncode == 0, done.stdout
    assert_measured(report)
    assert {(row["level"], row["result"]) for row in report["kit"]["rows"]} == {("run", "passed")}
    assert all(0 < row["share"] < 1.5 for row in report["kernels"]["rows"][1:])
    assert {row["in_graph"] for row in report["collectives"]["rows"]} == {False, True}


def test_a_wrong_kernel_and_a_crash_are_reported_and_what_came_before_is_kept(tmp_path):
    source = """
        import os
        import msgspec
        from engine.plugin import LinearKernel, Refusal, hookimpl
        from engine_cdna3 import plugin as cdna3

        class Idle(LinearKernel):
            name = "idle"

            def __call__(self, x, packed, out):
                out.zero_()

        api_version = 1
        engine_toolchain = cdna3.engine_toolchain
        engine_family = hookimpl(lambda: msgspec.structs.replace(cdna3.family, priority=1))
        engine_quantization = hookimpl(lambda target, spec: Idle(spec))
        engine_moe = hookimpl(lambda target, spec: os.abort() if spec.experts > 9 else Refusal("moe", "too few"))
    """
    env = install(tmp_path, "third", source) | {"TRITON_INTERPRET": "1"}
    done, report = make_report(tmp_path, "--plugin=third", "--quick", "--only=kit", "--only=kernels", env=env)
    assert (done.returncode, report["complete"], "benchmark" in report) == (1, True, False)
    assert "FAILED: kit: linear, norm, bias and gate: third/idle at 1 tokens: its result differs" in done.stdout
    assert report["kernels"]["rows"][-2]["kernel"] == "third/idle"
    assert report["kernels"]["rows"][-1] == {"error": "Its process crashed (Aborted)."}


def test_it_ends_at_its_time_limit(tmp_path):
    began, path = time.monotonic(), tmp_path / "report.json"
    assert not write_report(path, ["collectives", "benchmark"], 0.2, plugin=None, on_cpu=True, quick=False)
    report = json.loads(path.read_text())
    assert [report[part]["rows"][-1]["error"] for part in ("collectives", "benchmark")] == ["It ran out of time."] * 2
    assert time.monotonic() - began < 30


def test_a_machine_that_cannot_start_still_gets_a_file(tmp_path):
    assert not write_report(tmp_path / "report.json", ["kit"], 60, plugin="cdna9", on_cpu=True, quick=False)
    report = json.loads((tmp_path / "report.json").read_text())
    assert ("cdna9" in report["error"], bool(report["doctor"]["PyTorch"]), "kit" in report) == (True, True, False)


def test_a_file_that_cannot_be_written_is_refused_at_once(tmp_path):
    with pytest.raises(EngineError, match="--output"):
        write_report(tmp_path / "missing" / "report.json", ["kit"], 60, plugin=None, on_cpu=True, quick=False)


def test_a_wrong_sum_is_not_timed():
    class Lossy:
        def all_gather(self, own):
            return [own, own + 1]

        def all_reduce(self, partial):
            partial[:-1] += 2

    with pytest.raises(EngineError, match="wrong sum"):
        collectives._require_right(Lossy(), torch.ones(8), 2)


def test_the_bytes_and_flops_of_the_timed_calls():
    works = {each.name: each for each in kernels.works(kernels.FULL, torch.bfloat16)}
    assert works["linear 12288 → 4096 bfloat16, residual, 16 tokens"].nbytes == 2 * 12288 * 4096
    assert works["GQA decode, 64 × 4096"].nbytes == 64 * 4096 * 2 * 8 * 128 * 2
    assert works["MLA decode, 1 × 32768"].nbytes == 32768 * 576 * 2
    one, *_, many = (each for name, each in works.items() if name.startswith("moe") and "bfloat16" in name)
    assert (one.nbytes, many.nbytes) == pytest.approx([count * 3 * 4096 * 256 * 2 for count in (8, 128)])


def test_the_counted_flops_are_those_that_pytorch_counts():
    sizes, registry = kernels.FULL._replace(hidden=256, experts=16, tokens=(8,)), Registry.load()
    for work in [each for each in kernels.works(sizes, torch.float32) if each.name.startswith(("linear", "moe"))][:3]:
        operation = rank(work.spec, cpu(), [registry.plugins["reference"]], registry)
        call = operation.op.example(operation.kernel, 8, Random(torch.device("cpu")))
        with FlopCounterMode(display=False) as counted:
            call()
        assert work.flops == pytest.approx(counted.get_total_flops(), rel=0.01)


def test_every_family_has_a_kernel_for_each_timed_call():
    registry = Registry.load()
    for plugin in (each for each in registry.plugins.values() if each.family):
        for work in kernels.works(kernels.FULL, plugin.family.dtypes[0]):
            operation = rank(work.spec, plugin.family.cards[0], [plugin], registry)
            assert operation.assignment[work.phase].plugin == plugin.name, work.name


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("gpu-07.corp.example:29500 [0] NCCL WARN", "(hidden):29500 [0] NCCL WARN"),
        ("gpu-07_123.log by ann, not annie", "(hidden)_123.log by (hidden), not annie"),
        ("connect to 192.0.2.7:80 or [2001:db8::1]:80.", "connect to (hidden):80 or [(hidden)]:80."),
        ("from 192.0.2.7.", "from (hidden)."),
        ('File "/srv/project-x/core/run.py", line 3', 'File ".../run.py", line 3'),
        ("401 for https://mirror.example/x with hf_0123456789", "401 for (hidden) with (hidden)"),
        ("ROCR_VISIBLE_DEVICES=GPU-4b2c1a9f8d3e6f7a", "ROCR_VISIBLE_DEVICES=(hidden)"),
        *((text, text) for text in ("04:43:01 cdna3/linear, 3 TB/s", "cannot open /dev/dri/renderD128", "ROCm 7.2.4")),
    ],
)
def test_what_is_taken_out(monkeypatch, text, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu-07.corp.example")
    monkeypatch.setenv("USER", "ann")
    monkeypatch.setenv("HF_TOKEN", "hf_0123456789")
    assert privacy.scrubbed({"log": [text], "count": 1}) == {"log": [expected], "count": 1}
