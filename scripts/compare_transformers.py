"""Times one greedy request on the CPU, in fp32, against `transformers.generate`."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from engine import LLM, SamplingParams

PROMPT, REPLY, RUNS = list(range(1000, 1128)), 128, 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    name = parser.parse_args().model
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    llm = LLM(name, device="cpu", dtype="float32", enable_prefix_caching=False)
    params = SamplingParams(temperature=0, max_tokens=REPLY, ignore_eos=True)
    contenders: dict[str, Callable[[], object]] = {
        "engine": lambda: llm.generate({"prompt_token_ids": PROMPT}, params, use_tqdm=False),
        "transformers": lambda: model.generate(
            torch.tensor([PROMPT]), do_sample=False, min_new_tokens=REPLY, max_new_tokens=REPLY
        ),
    }
    seconds: dict[str, list[float]] = {contender: [] for contender in contenders}
    # In turns, so that a busy machine slows both alike. The first round warms up.
    for _ in range(1 + RUNS):
        for contender, run in contenders.items():
            began = time.perf_counter()
            run()
            seconds[contender].append(time.perf_counter() - began)
    for contender, (_, *timed) in seconds.items():
        print(f"{contender:<13}{REPLY / statistics.median(timed):6.1f} tokens/s")


if __name__ == "__main__":
    main()
