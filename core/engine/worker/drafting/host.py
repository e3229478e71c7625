"""Runs a drafter that works on the host. Its mistakes cost the request its drafts, and nothing else."""

import operator
from itertools import islice

from engine.planner.drafter import PlannedDrafter
from engine.scheduler.speculation import Proposer
from engine.utils.console import last_line, log


class HostDrafting:
    """Makes the scheduler's proposers from a drafter's, checking what they return."""

    def __init__(self, planned: PlannedDrafter, vocab_size: int) -> None:
        self._planned = planned
        self._vocab_size = vocab_size
        self._reported: set[type[Exception]] = set()

    def proposer(self, token_ids: list[int]) -> Proposer | None:
        """One request's proposer, or None for a drafter that runs on the device."""
        drafter = self._planned.drafter
        if drafter.on_device:
            return None
        own = None
        failed = False

        def propose(count: int, effort: int) -> list[int]:
            nonlocal own, failed
            if failed:
                return []
            try:
                if own is None:
                    own = drafter.proposer(token_ids)
                return [self._checked(token) for token in islice(own(count, effort), count)]
            except Exception as error:
                failed = True
                self._report(error)
                return []

        return propose

    def _checked(self, token: int) -> int:
        token = operator.index(token)
        if not 0 <= token < self._vocab_size:
            raise ValueError(f"it proposed token {token}, and the vocabulary has {self._vocab_size}")
        return token

    def _report(self, error: Exception) -> None:
        if type(error) not in self._reported:
            self._reported.add(type(error))
            cause = f"{type(error).__name__}: {last_line(error)}"
            log.warning("%s failed with %s. Such requests go on without drafts.", self._planned.label, cause)
