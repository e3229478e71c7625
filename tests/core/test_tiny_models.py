"""The tiny models are sensitive enough that a kernel with wrong attention scores fails their tests."""

import sys

import pytest
import torch

from support import oracle, published
from support.checkpoints import random_prompts
from support.families import with_fp8_inputs
from support.matrix import in_ci
from support.tiny import MODELS, Tiny


@pytest.mark.parametrize("name", in_ci(MODELS, "qwen3_next_fp8", "deepseek_v3_fp8", "mistral4_fp8", "kimi_k25_int4"))
def test_halved_prefill_scores_are_not_taken_for_rounding(name, tmp_path, monkeypatch):
    """As a miscompiled dot would give: only in prefill, and for MLA only the part without RoPE."""
    tiny, runs = Tiny(name, tmp_path), []
    model = tiny.load()
    attention = next(
        each for path, each in model.named_modules() if "vision" not in path and path.endswith("self_attn")
    )
    source = sys.modules[type(attention).__module__]
    attend = source.eager_attention_forward

    def attend_wrongly(module, query, *arguments, **named):
        query = query.clone()
        query[:, :, : len(prompt), : getattr(module, "qk_nope_head_dim", None)] /= 2
        return attend(module, query, *arguments, **named)

    with monkeypatch.context() as patch:
        patch.setattr(source, "eager_attention_forward", attend_wrongly)
        for prompt, reply in zip(random_prompts(2, 37), random_prompts(3, 3, seed=1), strict=True):
            values, tokens = oracle.logprobs(model, prompt, reply).topk(10)
            runs.append(
                (
                    prompt,
                    reply,
                    [dict(zip(*step, strict=True)) for step in zip(tokens.tolist(), values.tolist(), strict=True)],
                )
            )
    # The loosest bound that these models are ever held to.
    alter = with_fp8_inputs if MODELS[name][2] == published.BLOCK_FP8 else None
    with pytest.raises(AssertionError):
        oracle.assert_within_rounding(tiny, torch.float16, runs, routed=True, alter=alter)
