"""The kit's checks of a plugin's models, weight formats and drafters. They run on the CPU."""

from collections.abc import Callable, Iterator
from functools import partial

import msgspec
import torch

from engine.model.layers.base import Context
from engine.model.layers.config import Config
from engine.model.ops.common import format_cases, random_matrix
from engine.model.reference.weights import dequantize
from engine.platform.registry import Plugin, Registry
from engine.spec.architecture import Architecture
from engine.spec.drafter import DrafterSetup, DraftMethod
from engine.spec.examples import MismatchError, Random
from engine.spec.op import Case
from engine.spec.weights import WeightFormat

Check = Callable[[], list[Case]]
"""Raises if the declaration is wrong. Returns the specs on which to try the plugin's kernels as well."""

_VOCAB_SIZE = 7
_DRAFTS = 5


class UntestableError(Exception):
    """The kit cannot try a declaration. The message says why."""


def declaration_checks(plugin: Plugin, registry: Registry, dtype: torch.dtype) -> Iterator[tuple[str, Check]]:
    """Each check with the name of its case."""
    for architecture in plugin.architectures:
        if architecture.example:
            yield f"model builds, {architecture.name}", partial(_check_model, architecture, registry, dtype)
    for method in plugin.weight_formats:
        for form in method.examples:
            yield f"weight format, {method.name}, {form.describe()}", partial(_check_format, form, dtype)
    for drafter in plugin.drafters:
        yield f"drafter, {drafter.name}", partial(_check_drafter, drafter)


def _check_model(architecture: Architecture, registry: Registry, dtype: torch.dtype) -> list[Case]:
    context = Context(dtype, dtype, 16)
    architecture.build(Config(dict(architecture.example or {})), context)
    specs = dict.fromkeys(layer.spec for layer in context.layers if layer.spec)
    return [Case(f"{architecture.name}: {registry.op_for(spec).name} {spec.describe()}", spec) for spec in specs]


def _check_format(form: WeightFormat, dtype: torch.dtype) -> list[Case]:
    rows, columns = 2 * max(form.block_rows, 4), 2 * (form.group or 64)
    matrix = random_matrix(Random(torch.device("cpu")), form, rows, columns, dtype=dtype)
    weights = dequantize(matrix, form, torch.float32)
    if weights.shape != (rows, columns):
        raise MismatchError(f"it dequantized {[rows, columns]} weights to {list(weights.shape)}")
    if not weights.isfinite().all() or not weights.any():
        raise MismatchError("its random weights dequantize to zeros, or to values that are not finite")
    # Tensor parallelism and fused projections cut and join matrices along their rows.
    half = matrix.map(lambda tensor: tensor if tensor.ndim == 1 else tensor[: len(tensor) // 2])
    if not torch.equal(dequantize(half, form, torch.float32), weights[: rows // 2]):
        raise MismatchError("a row's weights depend on other rows")
    return format_cases(form, dtype)


def _check_drafter(method: DraftMethod) -> list[Case]:
    if method.takes_model or method.needs_predictor:
        raise UntestableError("It needs a checkpoint.")
    try:
        drafter = method.build(DrafterSetup(msgspec.convert({}, method.options_type), _DRAFTS, None, None, None))
    except (msgspec.ValidationError, AttributeError):
        raise UntestableError("It needs options, or a model.") from None
    if drafter.on_device:
        raise UntestableError("It runs on the device, beside a model.")
    token_ids = [0]
    propose = drafter.proposer(token_ids)
    for step in range(1, 40):
        before = list(token_ids)
        drafts = list(propose(_DRAFTS, 1000))
        if token_ids != before:
            raise MismatchError("it changed the request's tokens")
        if len(drafts) > _DRAFTS or not all(type(token) is int and token >= 0 for token in drafts):
            raise MismatchError(f"it proposed {drafts}, where up to {_DRAFTS} token ids were asked for")
        token_ids.append(step * step % _VOCAB_SIZE)
    return []
