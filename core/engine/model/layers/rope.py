"""Rotary position embedding: its settings, and the table of cosines and sines."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import torch
from torch import Tensor

from engine.model.layers.config import Config
from engine.spec.step_inputs import StepInput
from engine.utils.errors import EngineError

_Positive = Annotated[float, msgspec.Meta(gt=0)]
_KINDS = ("default", "linear", "llama3", "yarn", "proportional")


class _Nested(msgspec.Struct):
    rope_parameters: dict[str, Any] = {}
    rope_scaling: dict[str, Any] = {}


class _Settings(msgspec.Struct, kw_only=True):
    max_position_embeddings: Annotated[int, msgspec.Meta(gt=0)]
    rope_type: str = "default"
    rope_theta: _Positive = 10000.0
    partial_rotary_factor: Annotated[float, msgspec.Meta(gt=0, le=1)] = 1.0
    factor: _Positive | None = None
    original_max_position_embeddings: _Positive | None = None
    low_freq_factor: _Positive = 1.0
    high_freq_factor: _Positive = 4.0
    beta_fast: _Positive = 32.0
    beta_slow: _Positive = 1.0
    truncate: bool = True
    attention_factor: _Positive | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None


class Rope:
    """RoPE as config.json describes it. Make one for a model, so that its layers share the table."""

    mrope_section: tuple[int, int, int] | None = None
    """For M-RoPE: see `PagedAttentionSpec`. Whoever sets it also lists the input "rope_positions" below."""
    step_inputs: Sequence[StepInput] = ()
    """What the layers that use it must declare."""

    def __init__(self, config: Config, head_size: int, *, whole: bool = False) -> None:
        """`whole` applies it to all of `head_size`, whatever partial_rotary_factor says."""
        sections = config.read(_Nested)
        nested: dict[str, Any] = {}
        for section in (sections.rope_parameters, sections.rope_scaling):  # the second wins, in either spelling
            nested |= ({"rope_type": section["type"]} if "type" in section else {}) | section
        self.config = Config(config.values | nested)
        """The config with the RoPE settings at its top level, wherever they were."""
        self._settings = settings = self.config.read(_Settings)
        if settings.rope_type not in _KINDS:
            raise EngineError(
                f"config.json asks for rope scaling of type {settings.rope_type!r}. "
                f"The supported types are {', '.join(_KINDS)}; --hf-overrides can set another."
            )
        if settings.rope_type not in ("default", "proportional") and settings.factor is None:
            raise EngineError(f"config.json: {settings.rope_type} rope scaling needs a `factor`. Add one.")
        self._factor = settings.factor or 1.0
        self._original_length = settings.original_max_position_embeddings or settings.max_position_embeddings
        self._table: Tensor | None = None
        whole |= settings.rope_type == "proportional"
        self.size = int(head_size * (1 if whole else settings.partial_rotary_factor)) // 2 * 2
        stretched = self._original_length * self._factor if settings.rope_type in ("linear", "yarn") else 0
        self.max_length = max(settings.max_position_embeddings, int(stretched))

    def table(self, positions: int, device: torch.device) -> Tensor:
        """The cos/sin cache, [positions, size] in fp32: the cosines, then the sines."""
        if self._table is None:
            indices = torch.arange(positions, dtype=torch.float32, device=device)
            angles = indices[:, None] * self._inv_freq().to(device)
            self._table = torch.cat([angles.cos(), angles.sin()], dim=1) * self._mscale()
        return self._table

    def _inv_freq(self) -> Tensor:
        settings = self._settings
        pairs = torch.arange(self.size // 2, dtype=torch.float32)
        inv_freq: Tensor = 1 / settings.rope_theta ** (2 * pairs / self.size)
        if settings.rope_type == "proportional":  # the low-frequency pairs are not rotated
            return inv_freq * (pairs < settings.partial_rotary_factor * self.size // 2) / self._factor
        # Each kind of scaling blends every frequency with itself divided by the factor.
        if settings.rope_type == "llama3":
            rotations = self._original_length * inv_freq / (2 * math.pi)
            interpolated = (settings.high_freq_factor - rotations) / (
                settings.high_freq_factor - settings.low_freq_factor
            )
        elif settings.rope_type == "yarn":
            first, last = self._pair_with(settings.beta_fast), self._pair_with(settings.beta_slow)
            if settings.truncate:
                first, last = math.floor(first), math.ceil(last)
            first, last = max(first, 0), min(last, self.size - 1)
            interpolated = (pairs - first) / ((last - first) or 0.001)
        else:
            interpolated = torch.full_like(inv_freq, settings.rope_type == "linear")
        return inv_freq.lerp(inv_freq / self._factor, interpolated.clamp(0, 1))

    def _pair_with(self, rotations: float) -> float:
        """The index of the pair that makes so many rotations over the original context length."""
        return self.size / 2 * math.log(self._original_length / (2 * math.pi * rotations), self._settings.rope_theta)

    def _mscale(self) -> float:
        settings = self._settings
        if settings.rope_type != "yarn":
            return 1.0
        if settings.attention_factor:
            return settings.attention_factor
        growth = 0.1 * math.log(max(self._factor, 1))
        if settings.mscale and settings.mscale_all_dim:
            return (1 + settings.mscale * growth) / (1 + settings.mscale_all_dim * growth)
        return 1 + growth
