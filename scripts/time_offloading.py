"""Times a long prefix coming back from host memory, against computing it.

python scripts/time_offloading.py Qwen/Qwen3-8B --load-format dummy
"""

import argparse
import random
import time
from typing import Any

from engine import LLM, SamplingParams


def _seconds(llm: LLM, prompt: list[int]) -> tuple[float, int]:
    """To the first token. With the number of cached tokens."""
    params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    began = time.perf_counter()
    results = llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
    return time.perf_counter() - began, results[0].num_cached_tokens or 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--load-format", default="auto")
    parser.add_argument("--prefix", type=int, default=30_000, help="its tokens; the cache holds a quarter more")
    parser.add_argument("--kv-offloading-size", type=float, default=24)
    arguments = parser.parse_args()
    room = arguments.prefix * 5 // 4
    options: dict[str, Any] = {"load_format": arguments.load_format, "skip_tokenizer_init": True, "max_num_seqs": 32}
    options |= {"num_gpu_blocks_override": room // 16, "max_model_len": room // 16 * 16}
    first, second = (random.choices(range(200), k=arguments.prefix) for _ in range(2))
    with LLM(arguments.model, kv_offloading_size=arguments.kv_offloading_size, **options) as llm:
        _seconds(llm, first)
        computed, _ = _seconds(llm, second)
        restored, cached = _seconds(llm, first)
    print(f"{cached} tokens came back in {restored:.3f} s, and are computed in {computed:.3f} s")


if __name__ == "__main__":
    main()
