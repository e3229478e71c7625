"""Turns `bad_words`, `allowed_token_ids` and `thinking_token_budget` into the worker's token rules."""

from collections.abc import Collection, Sequence

from engine.config.sampling_params import SamplingParams
from engine.frontend.chat.template import ChatTemplate
from engine.frontend.tokenizer.tokenizer import Tokenizer
from engine.utils.errors import RequestError
from engine.worker.structured.guide import bitmask
from engine.worker.structured.rules import ThinkingBudget, TokenRules


def bad_sequences(words: Sequence[str], tokenizer: Tokenizer) -> list[list[int]]:
    """Each word's tokens, at the start of a text and after a space."""
    spellings = [spelling for word in words for spelling in (word.lstrip() or word, f" {word.lstrip()}")]
    sequences = [tokenizer.encode(spelling, add_special_tokens=False) for spelling in spellings if spelling != " "]
    return [sequence for sequence in sequences if sequence]


def thinking_budget(params: SamplingParams, chat: ChatTemplate, *, opened: bool) -> ThinkingBudget | None:
    """The request's budget for reasoning. None if it has none, or the reply cannot exceed it."""
    budget = params.thinking_token_budget
    if budget is None or budget < 0 or not chat.reasoning or (params.max_tokens and budget >= params.max_tokens):
        return None
    ids = {text: token for token, text in chat.reasoning_tokens.items()}
    start, end = chat.reasoning_opener, ids.get(chat.reasoning.end.strip())
    if start is None or end is None:
        raise RequestError(
            "A budget for reasoning needs its markers to be single tokens, and this model's are not. Leave it out.",
            "thinking_token_budget",
        )
    return ThinkingBudget(budget, start, end, opened)


def token_rules(
    vocab_size: int,
    allowed: Sequence[int] | None,
    sequences: Sequence[list[int]],
    budget: ThinkingBudget | None,
    banned_at_first: Collection[int],
) -> TokenRules | None:
    """The worker's rules, or None if there are none. `banned_at_first` are the tokens that `min_tokens` rules out."""
    if allowed is None and not sequences and not budget:
        return None
    everything = (1 << vocab_size) - 1
    mask = everything if allowed is None else bitmask(allowed)
    mask &= ~bitmask([sequence[0] for sequence in sequences if len(sequence) == 1])
    if not mask & ~bitmask(banned_at_first):
        field = "bad_words" if allowed is None else "allowed_token_ids"
        raise RequestError("allowed_token_ids, bad_words and min_tokens leave no token to sample.", field)
    return TokenRules(
        vocab_size=vocab_size,
        allowed=b"" if mask == everything else mask.to_bytes(-(-vocab_size // 8), "little"),
        bad_sequences=[sequence for sequence in sequences if len(sequence) > 1],
        budget=budget,
    )
