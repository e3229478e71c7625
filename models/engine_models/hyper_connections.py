"""Manifold-constrained hyper-connections (mHC), as DeepSeek-V4 and GLM-5.3-Flash store them."""

from typing import Annotated

import msgspec
import torch
from torch import Tensor

from engine.layers import Config, Context, Head, Layer, Reader, RmsNorm, Size, Stored, Sublayer
from engine.plugin import Norm
from engine_models.streams import Connections, Junction
from engine_ops.streams.sinkhorn import HyperConnectionKernel, HyperConnectionSpec, HyperConnectionWeights, Reading


class _Keys(msgspec.Struct, kw_only=True):
    hidden_size: Size
    rms_norm_eps: float
    hc_mult: Size = 4
    hc_sinkhorn_iters: Size = 20
    hc_eps: Annotated[float, msgspec.Meta(ge=0)] = 1e-6


class HyperConnections(Connections):
    """Reads config.json's hc_mult, hc_sinkhorn_iters, hc_eps and rms_norm_eps.

    A junction's tensors are NAME_fn, NAME_scale and NAME_base. `names` are those of a block's two, under its name.
    `read_out` is the full name of the one before the head. Without it, the head reads the mean of the streams.
    """

    def __init__(
        self,
        context: Context,
        config: Config,
        *,
        names: tuple[str, str] = ("hc_attn", "hc_ffn"),
        read_out: str | None = None,
    ) -> None:
        self._context = context
        self._keys = config.read(_Keys)
        self._names = names
        self._read_out = read_out
        self.count = self._keys.hc_mult

    def before(self, sublayer: Sublayer, block: str, part: int, *, adds_update: bool) -> Junction:
        return self._make("sublayer", f"{block}.{self._names[part]}", sublayer.release_norm(), adds_update)

    def before_head(self, head: Head, *, adds_update: bool) -> Junction:
        return self._make("weighted" if self._read_out else "mean", self._read_out, None, adds_update)

    def only_adding(self) -> Junction:
        return self._make("nothing")

    def _make(
        self, reads: Reading, name: str | None = None, norm: RmsNorm | None = None, adds_update: bool = True
    ) -> Junction:
        keys = self._keys
        spec = HyperConnectionSpec(
            streams=keys.hc_mult,
            hidden_size=keys.hidden_size,
            dtype=self._context.dtype,
            residual_dtype=self._context.residual_dtype,
            adds_update=adds_update,
            reads=reads,
            mix_norm=Norm(keys.rms_norm_eps),
            epsilon=keys.hc_eps,
            iterations=keys.hc_sinkhorn_iters,
            norm=norm.spec if norm else None,
        )
        return _HyperConnection(self._context, spec, name, norm)


class _HyperConnection(Layer):
    """One junction. It also applies the norm that the sublayer after it has released."""

    spec: HyperConnectionSpec

    def __init__(self, context: Context, spec: HyperConnectionSpec, name: str | None, norm: RmsNorm | None) -> None:
        self._norm = norm
        # How many of the projection's rows each stored scale is for.
        self._runs = [spec.streams, spec.streams, spec.streams**2] if spec.reads == "sublayer" else [spec.streams]
        shapes = {"fn": (spec.mixes, spec.width), "scale": (len(self._runs),), "base": (spec.mixes,)}
        self._own = [Stored(f"{name}_{part}", shape) for part, shape in shapes.items() if name]
        super().__init__(context, spec, [*self._own, *([norm.stored(spec.hidden_size)] if norm else [])])
        self.nbytes = self.parameters * torch.float32.itemsize

    def load(self, reader: Reader, kernel: HyperConnectionKernel) -> None:
        norm = self._norm.read(reader, self.spec.hidden_size) if self._norm else None
        weights = HyperConnectionWeights(norm=norm)
        if self._own:
            projection, scales, base = (reader.fetch(part, torch.float32) for part in self._own)
            scale = torch.cat([scales[index].expand(run) for index, run in enumerate(self._runs)])
            weights = HyperConnectionWeights(projection, scale, base, norm)
        self._kernel = kernel
        self._packed = kernel.pack(weights)

    def __call__(self, streams: Tensor, update: Tensor, gates: Tensor | None) -> tuple[Tensor, Tensor]:
        if gates is None:
            gates = streams.new_empty(len(streams), self.spec.num_gates, dtype=torch.float32)
        return self._kernel(streams, update, gates, self._packed), gates
