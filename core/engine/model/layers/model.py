"""What the engine needs from an architecture."""

from abc import ABC, abstractmethod

from torch import Tensor

from engine.model.layers.embedding import Embedding, Head
from engine.model.layers.mtp import Predictor
from engine.spec.batch import Batch
from engine.spec.sampling import SamplingSpec


class Model(ABC):
    """One rank's part of a model: the blocks that `context.parallel.blocks` gives it, the embedding and the head.

    It builds both ends on every pipeline stage, and the planner drops those that the stage does not need.
    """

    embedding: Embedding
    head: Head
    max_length: int
    """The longest context that the checkpoint supports."""
    skipped: tuple[str, ...] = ()
    """Shell patterns for tensors that a checkpoint may hold and the model does not use."""
    captures_prefill: bool = False
    """Whether a graph can replay it in a step with prompt tokens: its own code reads no count of a `Batch`."""
    predictor: Predictor | None = None
    """Its multi-token-prediction layer, if it has one and the context wants it."""

    @property
    def sampling(self) -> SamplingSpec:
        """The spec of the sampling that follows its head."""
        return SamplingSpec(vocab_size=self.embedding.vocab_size)

    @abstractmethod
    def __call__(self, residual: Tensor, batch: Batch, /) -> None:
        """Runs its blocks on the residual, [tokens, hidden_size], in place."""

    def run_for_tokens(self, stream: Tensor, batch: Batch, wanted: Tensor) -> Tensor:
        """Runs its blocks on the residual `stream`, and returns the rows at the indices `wanted`, which may be none.

        The caches must get every token. Whatever comes after the last cache can be left out for the other rows.
        """
        self(stream, batch)
        return stream.index_select(0, wanted)
