"""What a model is built from. A layer states its spec and its tensors when made, and holds no weights until
the plan is settled, so a model can be planned for a card that is not there."""

from engine.layers.attention import Attention
from engine.layers.base import Context
from engine.layers.config import Config
from engine.layers.embedding import Embedding, Head
from engine.layers.mlp import GatedMlp
from engine.layers.model import Architecture, Model
from engine.layers.rope import Rope
from engine.ops.batch import Batch

__all__ = ["Architecture", "Attention", "Batch", "Config", "Context", "Embedding", "GatedMlp", "Head", "Model", "Rope"]
