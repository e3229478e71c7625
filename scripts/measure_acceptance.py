"""Measures how many draft tokens are accepted in greedy chat replies, and checks that the replies do not change.

Takes a model and the flags of `engine serve`, with --speculative-config. It exits with 1 if a reply differs.
"""

import argparse
import sys

import msgspec

from engine import LLM, SamplingParams
from engine.cli.flags import add_engine_flags, engine_options

_PROMPTS = {
    "explaining": "Explain why the sky is blue.",
    "code": "Write a Python function that merges two sorted lists.",
    "arithmetic": "A train covers 180 km in 2 hours. How long does it take for 450 km? Show each step.",
    "story": "Tell a short story about a lighthouse keeper.",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=60, help="The most tokens in a reply. Default: 60.")
    add_engine_flags(parser)
    arguments = parser.parse_args(namespace=argparse.Namespace(command="measure_acceptance.py"))
    options = engine_options(arguments)
    if not options.speculation:
        parser.error("--speculative-config is empty")
    params = SamplingParams(temperature=0, max_tokens=arguments.tokens)
    chats = [[{"role": "user", "content": prompt}] for prompt in _PROMPTS.values()]
    without_drafts = options.without_speculation()
    with LLM(**msgspec.structs.asdict(without_drafts)) as llm:
        plain = [result.outputs[0].token_ids for result in llm.chat(chats, params, use_tqdm=False)]

    unchanged = True
    with LLM(**msgspec.structs.asdict(options)) as llm:
        for name, chat, expected in zip(_PROMPTS, chats, plain, strict=True):
            before = llm._frontend.stats
            reply = llm.chat(chat, params, use_tqdm=False)[0].outputs[0].token_ids
            after = llm._frontend.stats
            drafted = after.draft_tokens - before.draft_tokens
            accepted = after.accepted_tokens - before.accepted_tokens
            unchanged &= reply == expected
            print(
                f"{name:<11}{accepted} of {drafted} drafts accepted, {len(reply)} tokens in {len(reply) - accepted} "
                f"steps, {'the same' if reply == expected else 'ANOTHER'} reply"
            )
    sys.exit(0 if unchanged else 1)


if __name__ == "__main__":
    main()
