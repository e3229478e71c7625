"""The scheduler for an encoder, such as BERT."""

import time
from collections import deque

import msgspec

from engine.scheduler.outputs import append_token
from engine.scheduler.request import Request, Update
from engine.scheduler.scheduler import Scheduler
from engine.scheduler.sequence import Sequence, Status
from engine.scheduler.stats import Stats
from engine.scheduler.step import Admission, Row, Sampled, Step
from engine.spec.cache_group import FULL


class EncoderScheduler(Scheduler):
    """Packs whole prompts into steps. No prompt may be longer than the token budget.

    A request is in one step and keeps nothing on the device. So it takes no blocks, which for a short text would cost
    the host more time than the GPU needs to encode it, and its `req_index` is just its place in that step.
    """

    def __init__(self, *, max_num_seqs: int, token_budget: int) -> None:
        super().__init__(
            {FULL: 1}, block_size=1, max_num_seqs=max_num_seqs, token_budget=token_budget, prefix_caching=False
        )
        self._max_num_seqs = max_num_seqs
        self._in_flight: deque[list[Sequence]] = deque()

    @property
    def idle(self) -> bool:
        return not self._unfinished and not self._in_flight

    @property
    def stats(self) -> Stats:
        return msgspec.structs.replace(self._totals, running=sum(map(len, self._in_flight)), waiting=len(self._waiting))

    def add(self, request: Request) -> None:
        tokens = list(request.prompt)
        sequence = Sequence(request, tokens, len(tokens) + 1, request.priority, next(self._arrivals))
        self._unfinished[request.id] = sequence
        self._waiting.add(sequence)

    def schedule(self) -> Step | None:
        sequences: list[Sequence] = []
        budget = self._token_budget
        while self._waiting and len(sequences) < self._max_num_seqs:
            sequence = self._waiting.first
            budget -= len(sequence.tokens)
            if budget < 0:
                break
            self._waiting.pop()
            sequences.append(sequence)
        if not sequences:
            return None
        sequences.sort(key=lambda sequence: len(sequence.tokens) > 1)
        self._in_flight.append(sequences)
        step, now = Step(), time.monotonic()
        for req_index, sequence in enumerate(sequences):
            request = sequence.request
            sequence.status, sequence.steps_in_flight, sequence.first_scheduled_at = Status.RUNNING, 1, now
            step.admissions.append(
                Admission(req_index, request.sampling, [], [], second_segment=request.second_segment)
            )
            step.rows.append(Row(req_index, 0, request.prompt, True))
        return step

    def retire(self, step: Step, sampled: Sampled) -> list[Update]:
        updates = []
        for index, sequence in enumerate(self._in_flight.popleft()):
            if sequence.status is Status.RUNNING:  # it may have been aborted
                updates.append(append_token(sequence, sampled, index, self._totals))
                self._finish(sequence)
        return updates
