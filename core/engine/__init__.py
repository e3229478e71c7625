"""An LLM inference server for AMD GPUs."""

import importlib
from typing import TYPE_CHECKING

from engine.utils.version import __version__ as __version__

if TYPE_CHECKING:
    from engine.config.lora import LoRARequest
    from engine.config.pooling import PoolingParams
    from engine.config.sampling_params import SamplingParams, StructuredOutputsParams
    from engine.frontend.llm import LLM
    from engine.frontend.outputs import (
        CompletionOutput,
        EmbeddingRequestOutput,
        Logprob,
        RequestOutput,
        ScoringRequestOutput,
    )
    from engine.utils.errors import EngineError, RequestError

__all__ = [
    "LLM",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "EngineError",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
]

_HOMES = ("utils.errors", "frontend.outputs", "config.sampling_params", "config.pooling", "config.lora", "frontend.llm")


def __getattr__(name: str) -> object:
    # Imported on first use, so that `engine --help` and child processes start quickly.
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"engine.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
