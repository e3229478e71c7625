"""An LLM inference server for AMD GPUs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from engine.errors import EngineError, RequestError
    from engine.llm import LLM
    from engine.outputs import CompletionOutput, Logprob, RequestOutput
    from engine.sampling_params import SamplingParams, StructuredOutputsParams

__all__ = [
    "LLM",
    "CompletionOutput",
    "EngineError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
]
__version__ = "0.1.0"

_HOMES = ("errors", "outputs", "sampling_params", "llm")


def __getattr__(name: str) -> object:
    # Imported on first use, so that `engine --help` and child processes start quickly.
    if name in __all__:
        for home in _HOMES:
            module = importlib.import_module(f"engine.{home}")
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
