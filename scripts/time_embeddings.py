"""Times an embedding model against sentence-transformers, on one GPU and in float16, from texts to vectors.

It needs `pip install sentence-transformers`. Exits with 1 if the engine is slower, or if the vectors differ.
"""

import argparse
import importlib
import random
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from engine import LLM

_WORDS = ("the", "river", "carried", "small", "boats", "past", "a", "market", "where", "people", "sold", "bread")
# The number of texts, and the fewest and most words in one.
_LOADS = {"one query": (1, 12, 12), "sentences": (8192, 5, 40), "passages": (2048, 100, 400)}
_BATCH_SIZES = (32, 128, 512)  # sentence-transformers gets the best of these
_LEAST_COSINE = 0.999


def _seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(1 + repeats):
        began = time.perf_counter()
        call()
        times.append(time.perf_counter() - began)
    return statistics.median(times[1:])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="google-bert/bert-base-uncased")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scale", type=float, default=1, help="multiplies the number of texts")
    arguments = parser.parse_args()
    on_gpu = torch.cuda.is_available()
    dtype = "float16" if on_gpu else "float32"
    library: Any = importlib.import_module("sentence_transformers")
    theirs = library.SentenceTransformer(arguments.model).to(getattr(torch, dtype))
    draw = random.Random(0)
    passed = True
    print(f"{arguments.model} on {torch.cuda.get_device_name() if on_gpu else 'the CPU'}, in texts a second")
    # sentence-transformers takes the mean for a checkpoint that has no pooling files.
    pooler = {"pooling_type": "MEAN"} if arguments.model == parser.get_default("model") else {}
    with LLM(arguments.model, dtype=dtype, pooler_config=pooler) as llm:
        for name, (count, fewest, most) in _LOADS.items():
            lengths = [draw.randint(fewest, most) for _ in range(max(int(count * arguments.scale), 1))]
            texts = [" ".join(draw.choices(_WORDS, k=length)) for length in lengths]
            embed = partial(llm.embed, texts, truncate_prompt_tokens=-1, use_tqdm=False)
            ours = _seconds(embed, arguments.repeats)
            best = min(_seconds(partial(theirs.encode, texts, batch_size=n), arguments.repeats) for n in _BATCH_SIZES)
            vectors = torch.tensor([output.outputs.embedding for output in embed()])
            cosine = torch.cosine_similarity(vectors, torch.tensor(theirs.encode(texts)).float()).min().item()
            rates = f"engine {len(texts) / ours:,.0f}, sentence-transformers {len(texts) / best:,.0f}"
            print(f"{name}: {rates}; the lowest cosine between them is {cosine:.5f}")
            passed &= ours <= best and cosine >= _LEAST_COSINE
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
