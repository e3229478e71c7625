"""Each family's kernels behind `engine serve`: interpreted in fp16, or on the GPU in bf16 with graphs."""

import pytest
import torch

from support import oracle
from support.checkpoints import random_prompts
from support.plugins import FAMILIES, ON_GPU, SLOW_ON_CPU, install
from support.servers import serve

pytestmark = pytest.mark.usefixtures("one_core")
# The kit and test_large_families.py interpret every family's kernels, so CI takes only one through a server.
CASES = [pytest.param(name, marks=[] if name == "rdna2" else SLOW_ON_CPU) for name in FAMILIES]


@pytest.mark.parametrize("name", CASES)
def test_matches_transformers(tiny, name):
    dtype = torch.bfloat16 if ON_GPU and name != "rdna2" else torch.float16
    with serve(tiny, "--plugin", name, "--max-num-batched-tokens", 16, "--num-gpu-blocks-override", 40) as server:
        prompts = random_prompts(1, 15, 36)
        runs = server.greedy(prompts, 4) + server.greedy(prompts[-1:], 3)
        assert str(dtype).removeprefix("torch.") + "," in server.log
        assert server.log.count(f"  {name}/") == 7
        assert "FAILED" not in server.log
    oracle.assert_within_rounding(tiny, dtype, runs)


@(pytest.mark.gpu if ON_GPU else pytest.mark.matrix)
def test_a_wrong_attention_kernel_is_demoted_and_the_mixed_plan_serves(tiny, tmp_path):
    source = """
        import msgspec
        from engine.plugin import hookimpl
        from engine_hopper import plugin

        api_version = 1
        engine_family = hookimpl(lambda: plugin.engine_family())
        engine_toolchain = hookimpl(lambda: plugin.engine_toolchain())
        engine_kv_layout = hookimpl(lambda target, spec: plugin.engine_kv_layout(target, spec))
        engine_sampling = hookimpl(lambda target, spec: plugin.engine_sampling(target, spec))

        @hookimpl
        def engine_attention(target, spec, layout):
            if kernel := plugin.engine_attention(target, msgspec.structs.replace(spec, scale=1.0), layout):
                kernel.spec = spec
            return kernel
    """
    flags = ("--plugin", "third", "--max-num-batched-tokens", 16, "--num-gpu-blocks-override", 40)
    with serve(tiny, *flags, env=install(tmp_path, "third", source)) as server:
        assert "SELF-TEST FAILED: third/attention" in server.log
        assert "third/sampling" in server.log
        assert not ON_GPU or "graphs: off (reference/" in server.log
        runs = server.greedy(random_prompts(1, 20, 45), 12)
    oracle.assert_within_rounding(tiny, torch.bfloat16 if ON_GPU else torch.float16, runs)
