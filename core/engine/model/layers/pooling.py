"""What the engine needs from a model that embeds or scores."""

from abc import abstractmethod

from torch import Tensor

from engine.model.layers.base import Layer
from engine.model.layers.model import Model


class Pooler(Layer):
    """Takes the place of the LM head. It makes a prompt's vector from the row of its last token."""

    size: int
    """The length of a prompt's vector: the embedding's if the model embeds, plus one if it scores."""
    tied_to: None = None

    @abstractmethod
    def logits(self, hidden_states: Tensor, out: Tensor) -> Tensor:
        """Fills `out`, which is [rows, size] in fp32, on every rank."""


class PoolingModel(Model):
    """A model that is built for `Context.pooling`. Its result for a prompt must be in the row of the last token."""

    head: Pooler  # type: ignore[assignment]
    is_encoder: bool = False
    """Whether its tokens attend to each other both ways. It then has no cache, and gets each prompt whole."""
    pair_template: str | None = None
    """A Jinja template that makes one prompt of a query and a document. None if the tokenizer joins them."""

    @property
    def sampling(self) -> None:  # type: ignore[override]
        return None
