"""What a method of drafting provides. No drafter can change a reply: a bad draft is only rejected."""

from collections.abc import Callable

from torch import Tensor

from engine.scheduler.speculation import Proposer
from engine.worker.inputs import Inputs

Pick = Callable[[Tensor, int], None]
"""Samples the rows' draft of that number, counted from 0, from logits [rows, vocabulary] into `Inputs.tokens`."""


class Drafter:
    """One that works from the text overrides `guesser`. One that has weights overrides the other two.

    Those run on every rank, and must not wait for the device.
    """

    reads_stream = False
    """Whether `observe` is called."""

    def guesser(self, tokens: list[int]) -> Proposer | None:
        """For a request, whose list of tokens will grow. None leaves its drafts to `propose`."""
        return None

    def propose(self, inputs: Inputs, pick: Pick) -> None:
        """Comes before the model, in a step that verifies."""

    def observe(self, inputs: Inputs, stream: Tensor) -> None:
        """Comes after sampling, in every step, with the residual stream that the model's last block left."""
