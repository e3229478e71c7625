"""What a model is built from. A layer states its spec and its tensors when made, and holds no weights until
the plan is settled, so a model can be planned for a card that is not there."""

from engine.model.layers.attention import Attention
from engine.model.layers.base import Context, RmsNorm
from engine.model.layers.config import Config
from engine.model.layers.embedding import Embedding, Head
from engine.model.layers.gdn import GatedDeltaNet
from engine.model.layers.mla import LatentAttention
from engine.model.layers.mlp import GatedMlp
from engine.model.layers.model import Model
from engine.model.layers.moe import Moe, SharedExpert
from engine.model.layers.mtp import Predictor
from engine.model.layers.rope import Rope
from engine.spec.architecture import Architecture
from engine.spec.batch import Batch
from engine.spec.mla import QueryGrowth
from engine.spec.moe import Routing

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
