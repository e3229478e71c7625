"""Keeps expert-parallel replicas in lockstep. Their leaders agree on each step, in rounds of one message to each.

A leader begins a round when it has a step or has come to a call, and joins any that another begins. So an idle one
sleeps on its sockets, and when all are idle nothing is sent.
"""

from typing import NamedTuple

import msgspec

from engine.spec.kernel import Phase
from engine.utils.process import Channel


class Proposal(msgspec.Struct, array_like=True):
    """What one leader would run next."""

    size: tuple[Phase, int] | None
    """Its step's phase and padded tokens, if it has one."""
    at_call: bool
    """Whether it is ready for the next call."""


class Agreement(NamedTuple):
    sizes: list[tuple[Phase, int]]
    """Of the replicas that have a step."""
    all_at_call: bool


class Lockstep:
    """One leader's side of the rounds."""

    def __init__(self, peers: list[Channel]) -> None:
        self._peers = peers
        self.awaits_others = False
        """Whether it has told the others that it is at a call, and some of them are not."""

    def agree(self, own: Proposal) -> Agreement:
        """Takes part in a round, if there is cause for one."""
        is_news = own.size or (own.at_call and not self.awaits_others)
        if not is_news and not any(peer.poll() for peer in self._peers):
            return Agreement([], False)
        Channel.send_to_all(self._peers, own)
        proposals = [own, *(peer.receive() for peer in self._peers)]
        all_at_call = all(each.at_call for each in proposals)
        self.awaits_others = own.at_call and not all_at_call
        return Agreement([each.size for each in proposals if each.size], all_at_call)
