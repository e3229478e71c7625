"""Half of a decoder block: attention or a feed-forward network, with the norm before it."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from engine.model.layers.base import RmsNorm
from engine.model.layers.reduce import Reduce
from engine.spec.batch import Batch


class Sublayer(ABC):
    """residual += all_reduce(f(norm(residual))), where each rank computes a share of f."""

    reduce: Reduce
    """What adds its update to the residual. An output `Linear` has one."""
    captures_prefill: bool = False
    """Whether a graph can replay it in a step with prompt tokens: its own code reads no count of a `Batch`."""

    @abstractmethod
    def add_update(self, hidden_states: Tensor, batch: Batch | None, out: Tensor) -> None:
        """Adds this rank's share of the update to `out`, which may be the same tensor as `hidden_states`.

        `hidden_states` is the residual, or its norm after `release_norm`. Attention always gets a batch.
        A feed-forward network gets None when it runs on only some of the step's tokens.
        """

    def release_norm(self) -> RmsNorm | None:
        """Gives up its input norm, if it can, for the `Reduce` before it to apply. Only called before planning."""
        return None

    def __call__(self, stream: Tensor, batch: Batch | None = None) -> None:
        """Updates the residual `stream`, [tokens, hidden_size], in place."""
        if self.reduce.folded:
            self.add_update(stream, batch, stream)
            return
        update = torch.zeros_like(stream)
        self.add_update(stream, batch, update)
        self.reduce(update, stream)
