"""Offers the bundled architectures, with their operations and formats, to the engine.

Each module lists what it adds, under the names below. So a new architecture is a new file, and changes no other.
"""

import importlib
import pkgutil
from types import ModuleType
from typing import Any

import engine_models as models
import engine_ops as operations
from engine.formats import FallbackTemplate, ReasoningFormat, TokenizerFormat, ToolFormat
from engine.layers import Architecture
from engine.plugin import DraftMethod, Op, QuantizationMethod, hookimpl

api_version = 1


def _listed(package: ModuleType, name: str) -> list[Any]:
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [each for module in found for each in getattr(importlib.import_module(module.name), name, ())]


@hookimpl
def engine_models() -> list[Architecture]:
    return _listed(models, "ARCHITECTURES")


@hookimpl
def engine_ops() -> list[Op[Any]]:
    return _listed(operations, "OPS")


@hookimpl
def engine_weight_formats() -> list[QuantizationMethod]:
    return _listed(models, "WEIGHT_FORMATS")


@hookimpl
def engine_drafters() -> list[DraftMethod]:
    return _listed(models, "DRAFTERS")


@hookimpl
def engine_formats() -> list[ReasoningFormat | ToolFormat]:
    return _listed(models, "FORMATS")


@hookimpl
def engine_tokenizers() -> list[TokenizerFormat]:
    return _listed(models, "TOKENIZERS")


@hookimpl
def engine_fallback_templates() -> list[FallbackTemplate]:
    return _listed(models, "FALLBACK_TEMPLATES")
