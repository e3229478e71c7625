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
    streams: int = 1
    """How many residual streams a token has. They all cross to the next pipeline stage, side by side in one row."""
    returns_streams: bool = False
    """Whether the last stage returns the streams too, for a drafter. `logits` must then read them out."""
    splits_images: bool = True
    """Whether a prefill chunk may end inside a picture. Not if a picture's tokens attend to each other both ways."""
    reads_image_features: bool = False
    """Whether this stage's blocks read `Batch.image_features`. It then has the vision tower, like the first."""

    @property
    def sampling(self) -> SamplingSpec:
        """The spec of the sampling that follows its head."""
        return SamplingSpec(vocab_size=self.embedding.vocab_size)

    @abstractmethod
    def __call__(self, residual: Tensor, batch: Batch, /) -> Tensor | None:
        """Runs its blocks on the residual, [tokens, hidden_size], in place.

        A model with several `streams` returns its result instead: the streams, or on the last stage the head's input.
        It gets the embeddings on the first stage, and the streams on the others.
        """

    def run(self, residual: Tensor, batch: Batch) -> Tensor:
        """Runs its blocks, and returns what goes to the next stage or to the head."""
        result = self(residual, batch)
        return residual if result is None or self.streams == 1 else result

    def logits(self, hidden_states: Tensor, out: Tensor) -> Tensor:
        """Fills `out` with the logits for some rows of the last stage's result."""
        return self.head.logits(hidden_states, out)

    def run_for_tokens(self, stream: Tensor, batch: Batch, wanted: Tensor) -> Tensor:
        """Runs its blocks on the residual `stream`, and returns the rows at the indices `wanted`, which may be none.

        The caches must get every token. Whatever comes after the last cache can be left out for the other rows.
        """
        return self.run(stream, batch).index_select(0, wanted)
