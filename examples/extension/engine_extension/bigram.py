"""A drafter on the host: each token is followed by whatever followed it last time."""

from itertools import pairwise
from typing import Annotated

import msgspec

from engine.plugin import Drafter, DrafterSetup, DraftMethod, Proposer


class BigramOptions(msgspec.Struct):
    """The method's own keys of --speculative-config."""

    lookback: Annotated[int, msgspec.Meta(ge=2)] = 1024


class Bigram(Drafter):
    """Drafts from the pairs among a request's last `lookback` tokens."""

    def __init__(self, lookback: int) -> None:
        self._lookback = lookback

    def proposer(self, token_ids: list[int]) -> Proposer:
        def propose(count: int, effort: int) -> list[int]:
            recent = token_ids[-min(self._lookback, effort) :]
            followers = dict(pairwise(recent))
            drafts = [recent[-1]]
            while len(drafts) <= count and drafts[-1] in followers:
                drafts.append(followers[drafts[-1]])
            return drafts[1:]

        return propose


class BigramMethod(DraftMethod):
    name = "bigram"
    options_type = BigramOptions
    default_num_speculative_tokens = 2

    def build(self, setup: DrafterSetup) -> Drafter:
        return Bigram(setup.options.lookback)
