import pytest
import torch

from engine import LLM
from support import oracle
from support.checkpoints import random_prompts, write_checkpoint
from support.mixed import check_mixed_batch
from support.plugins import gated_product, install
from support.published import QWEN3_8B
from support.servers import serve

pytestmark = pytest.mark.gpu
SMALL = ("--num-gpu-blocks-override", 400, "--max-num-seqs", 8, "--max-num-batched-tokens", 16)


def test_qwen3_8b_layers_with_graphs_and_no_compile_under_traffic(tmp_path):
    shape = {
        name: value for name, value in QWEN3_8B.items() if name not in ("architectures", "rope_theta", "torch_dtype")
    }
    with torch.device("cuda"):
        folder = write_checkpoint(tmp_path / "model", "Qwen3", **shape | {"num_hidden_layers": 2})
    cache = tmp_path / "triton"
    flags = ("--max-num-batched-tokens", 1024, "--kv-cache-memory-bytes", "6G")
    with serve(folder, *flags, env={"TRITON_CACHE_DIR": str(cache)}) as server:
        assert "graphs: on" in server.log
        assert "Captured 0" not in server.log
        assert "FAILED" not in server.log
        compiled = set(cache.glob("*/*.ttir"))
        assert compiled
        runs = server.greedy(random_prompts(3000), 20) + server.greedy(random_prompts(*range(1, 300, 4)), 12)
        for count in (2, 3, 17, 33):
            runs += server.greedy(random_prompts(*range(1, count + 1), seed=count), 5)
        server.client.completions.create(model="model", prompt=[1], n=5, top_p=0.9, presence_penalty=1)
        late = {path.name for path in set(cache.glob("*/*.ttir")) - compiled}
        assert not late
    oracle.assert_within_rounding(folder, torch.bfloat16, runs)


@pytest.mark.parametrize("layout", [{}, {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}], ids=str)
def test_masks_biases_and_prompt_logprobs_with_overlap_compile_nothing(tiny, tmp_path, monkeypatch, layout):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    sizes = {"num_gpu_blocks_override": 12, "max_num_seqs": 8, "max_num_batched_tokens": 32}
    with LLM(tiny, dtype="float16", distributed_backend="gloo" if layout else "auto", **sizes, **layout) as llm:
        compiled = set(tmp_path.glob("*/*.ttir"))
        for _ in range(5):
            check_mixed_batch(llm, oracle.load(tiny), tolerance=0.05)  # a wrong row or mask is off by about 1
        assert set(tmp_path.glob("*/*.ttir")) == compiled


@pytest.mark.parametrize(
    ("misdeed", "expected"),
    [
        ("out.mul_(1.2)", "SELF-TEST FAILED: third/product"),
        ("out.sum().item()", "Starting again without graphs"),
        ("out.mul_(3 if torch.cuda.is_current_stream_capturing() else 1)", "GRAPHS ARE OFF"),
    ],
)
def test_a_bad_kernel_costs_only_speed(tiny, tmp_path, misdeed, expected):
    with serve(tiny, *SMALL, env=install(tmp_path, "third", gated_product(misdeed))) as server:
        assert expected in server.log
        runs = server.greedy(random_prompts(1, 20, 45), 12)
    oracle.assert_within_rounding(tiny, torch.bfloat16, runs)
