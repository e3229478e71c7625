"""The layers that a model is built from.

A layer declares its spec and its tensors when it is made, and holds no weights until the plan is settled.
So a model can be planned for a GPU that is not there.
"""

from engine.config.pooling import Pooling
from engine.model.checkpoint.stored import Reader, Stored
from engine.model.layers.attention import Attention, AttentionNames
from engine.model.layers.base import Context, Layer, RmsNorm
from engine.model.layers.cached import CachedLayer, StatefulLayer
from engine.model.layers.config import Config
from engine.model.layers.decoder import Count, Decoder, DecoderConfig, DecoderNames, PredictorNames, Size
from engine.model.layers.embedding import Embedding, Head
from engine.model.layers.gdn import GatedDeltaNet, GatedDeltaNetNames, KimiDeltaAttention
from engine.model.layers.image_inputs import ImagePositions
from engine.model.layers.linear import Linear, Projection, head_rows
from engine.model.layers.mla import LatentAttention, LatentAttentionNames
from engine.model.layers.mlp import GatedMlp, MlpNames
from engine.model.layers.model import Model
from engine.model.layers.moe import Moe, MoeNames, SharedExpert
from engine.model.layers.mtp import Predictor
from engine.model.layers.parallel import Parallel
from engine.model.layers.pooling import Pooler, PoolingModel
from engine.model.layers.reduce import Reduce
from engine.model.layers.rope import Rope
from engine.model.layers.sublayer import Sublayer
from engine.model.layers.tower import Tower
from engine.model.quantization.source import MatrixSource
from engine.spec.activation import Activation
from engine.spec.architecture import Architecture
from engine.spec.batch import Batch
from engine.spec.cache_group import CacheGroup
from engine.spec.image_span import ImageSpan
from engine.spec.mla import QueryGrowth
from engine.spec.moe import Routing
from engine.spec.step_inputs import StepInput
from engine.spec.vision import ImageProcessor, ProcessedImage, Vision

__all__ = [
    "Activation",
    "Architecture",
    "Attention",
    "AttentionNames",
    "Batch",
    "CacheGroup",
    "CachedLayer",
    "Config",
    "Context",
    "Count",
    "Decoder",
    "DecoderConfig",
    "DecoderNames",
    "Embedding",
    "GatedDeltaNet",
    "GatedDeltaNetNames",
    "GatedMlp",
    "Head",
    "ImagePositions",
    "ImageProcessor",
    "ImageSpan",
    "KimiDeltaAttention",
    "LatentAttention",
    "LatentAttentionNames",
    "Layer",
    "Linear",
    "MatrixSource",
    "MlpNames",
    "Model",
    "Moe",
    "MoeNames",
    "Parallel",
    "Pooler",
    "Pooling",
    "PoolingModel",
    "Predictor",
    "PredictorNames",
    "ProcessedImage",
    "Projection",
    "QueryGrowth",
    "Reader",
    "Reduce",
    "RmsNorm",
    "Rope",
    "Routing",
    "SharedExpert",
    "Size",
    "StatefulLayer",
    "StepInput",
    "Stored",
    "Sublayer",
    "Tower",
    "Vision",
    "head_rows",
]
