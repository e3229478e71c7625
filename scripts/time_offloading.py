"""Times a long prefix coming back from host memory, and what offloading costs a chat workload that keeps evicting.

python scripts/time_offloading.py Qwen/Qwen3-8B --load-format dummy
"""

import argparse
import random
import time
from typing import Any

from engine import LLM, SamplingParams


def _seconds(llm: LLM, prompts: list[list[int]], max_tokens: int) -> tuple[float, int]:
    """With the first prompt's cached tokens."""
    params = SamplingParams(temperature=0, max_tokens=max_tokens, ignore_eos=True, detokenize=False)
    began = time.perf_counter()
    results = llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], params, use_tqdm=False)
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
    chat_seconds = []
    for size in (0, arguments.kv_offloading_size):
        draw = random.Random(0)
        first, second = (draw.choices(range(200), k=arguments.prefix) for _ in range(2))
        chats = [draw.choices(range(200), k=draw.randint(32, min(512, room // 4))) for _ in range(160)]
        with LLM(arguments.model, kv_offloading_size=size, **options) as llm:
            _seconds(llm, [first], 1)
            computed, _ = _seconds(llm, [second], 1)
            if size:
                restored, cached = _seconds(llm, [first], 1)
                print(f"{cached} tokens came back in {restored:.3f} s, and are computed in {computed:.3f} s")
            chat_seconds.append(_seconds(llm, chats, min(96, room // 4))[0])
    print(f"32 requests at a time take {chat_seconds[0]:.2f} s, and {chat_seconds[1]:.2f} s with offloading")


if __name__ == "__main__":
    main()
