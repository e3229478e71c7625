"""What a model is built from. A layer states its spec and its tensors when made, and holds no weights until
the plan is settled, so a model can be planned for a card that is not there."""

from engine.layers.attention import Attention
from engine.layers.base import Context, RmsNorm
from engine.layers.config import Config
from engine.layers.delta import GatedDeltaNet
from engine.layers.embedding import Embedding, Head
from engine.layers.latent import LatentAttention
from engine.layers.mlp import GatedMlp
from engine.layers.model import Architecture, Model
from engine.layers.moe import Moe, SharedExpert
from engine.layers.predictor import Predictor
from engine.layers.rope import Rope
from engine.ops.batch import Batch
from engine.ops.latent import QueryGrowth
from engine.ops.moe import Routing

__all__ = [
    "Architecture",
    "Attention",
    "Batch",
    "Config",
    "Context",
    "Embedding",
    "GatedDeltaNet",
    "GatedMlp",
    "Head",
    "LatentAttention",
    "Model",
    "Moe",
    "Predictor",
    "QueryGrowth",
    "RmsNorm",
    "Rope",
    "Routing",
    "SharedExpert",
]
