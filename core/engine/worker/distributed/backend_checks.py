"""Tries the backend on a step's largest collectives, so that a broken one shows before any weight is read."""

import torch

from engine.planner.plan import Plan
from engine.utils.console import size
from engine.utils.errors import EngineError
from engine.worker.replays import GraphKey, Replays

_REPLAYS = 2
_EXCHANGED_ROWS = 256


class AllReduceCheck:
    """Sums small integers, which every dtype holds exactly. Each rank of the group must make the same calls."""

    def __init__(self, plan: Plan) -> None:
        self._parallel = plan.parallel
        shape = (1 + plan.token_budget, plan.model.embedding.hidden_size)
        self._values = torch.empty(shape, dtype=plan.dtype, device=plan.placement.device)
        indices = torch.arange(self._values.numel(), dtype=torch.int32, device=plan.placement.device)
        self._pattern = indices.remainder_(3).view(shape).to(plan.dtype)
        self._replays = Replays()
        self._replicas = plan.parallel.replicas.size if plan.spread_layers else 1

    def run_eagerly(self) -> None:
        if not self._is_right(None):
            raise EngineError(f"An all-reduce of {size(self._values.nbytes)} gave wrong sums. Try NCCL_P2P_DISABLE=1.")

    def replays_are_right(self) -> bool:
        key = GraphKey("all-reduce", "decode", len(self._values))
        with self._replays.capturing():
            self._replays.run(key, self._all_reduce)
        results = [self._is_right(key) for _ in range(_REPLAYS)]
        return all(results)

    def _is_right(self, key: GraphKey | None) -> bool:
        rank, ranks = self._parallel.rank, self._parallel.size
        self._pattern.add_(1).remainder_(3)  # so that the last sums are wrong now
        torch.add(self._pattern, rank % 2, out=self._values)
        self._replays.run(key, self._all_reduce)
        return torch.equal(self._values, (self._pattern * ranks + ranks // 2) * self._replicas)

    def _all_reduce(self) -> None:
        # A backend has other protocols for one token than for many.
        self._parallel.all_reduce(self._values[:-1])
        self._parallel.all_reduce(self._values[-1:])
        if (dcp := self._parallel.dcp).size > 1:
            # Some rows go to every rank, and come back from the next one.
            rows = self._values[:_EXCHANGED_ROWS]
            sent, received = rows.new_zeros(2, dcp.size * len(rows), rows.shape[1])
            dcp.all_gather_into(sent, rows)
            dcp.all_to_all(received, sent)
            rows.copy_(received.chunk(dcp.size)[(dcp.rank + 1) % dcp.size])
        if self._replicas > 1:
            # Each rank's rows come back once from every replica.
            gathered = self._values.new_empty(self._replicas * len(self._values), self._values.shape[1])
            self._parallel.replicas.all_gather_into(gathered, self._values)
            self._parallel.replicas.reduce_scatter(self._values, gathered)


class AllToAllCheck:
    """Checks an all-to-all of the size of a step's logits. Each value encodes its sender and its receiver."""

    def __init__(self, plan: Plan) -> None:
        self._parallel = parallel = plan.parallel
        count = -(-plan.max_logits * plan.vocab_size // parallel.size**2)
        self._sent, self._received = torch.zeros(2, parallel.size, count, device=plan.placement.device)
        self._ranks = torch.arange(parallel.size, device=plan.placement.device)[:, None]
        self._replays = Replays()
        self._trials = 0

    def is_right(self, *, captured: bool) -> bool:
        key = GraphKey("all-to-all", "decode", self._sent.shape[1])
        results = [self._exchange_is_right(key)]
        if captured:
            with self._replays.capturing():
                self._replays.run(key, self._exchange)
            results += [self._exchange_is_right(key) for _ in range(_REPLAYS)]
        return all(results)

    def _exchange_is_right(self, key: GraphKey) -> bool:
        rank, ranks = self._parallel.rank, self._parallel.size
        self._trials += 1  # so that the last values are wrong now
        self._sent.copy_(self._trials + rank * ranks + self._ranks)
        self._replays.run(key, self._exchange)
        return bool((self._received == self._trials + self._ranks * ranks + rank).all())

    def _exchange(self) -> None:
        self._parallel.all_to_all(self._received, self._sent)
