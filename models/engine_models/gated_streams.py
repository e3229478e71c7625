"""The gated connections between Qwen3.8-Flash-Next's sublayers and its residual streams."""

from torch import Tensor

from engine.layers import Context, Head, Layer, Linear, Reader, RmsNorm, Stored, Sublayer
from engine_models.streams import Connections, Junction
from engine_ops.streams.gated import StreamGateKernel, StreamGateSpec, StreamNormKernel, StreamNormSpec


class GatedStreams(Connections):
    """Its sublayers and its head have no norm of their own, so it drops the ones that they were made with.

    The head's only says where the last junction's tensors are: it must be named as that junction's norm.
    """

    def __init__(self, context: Context, *, count: int, hidden_size: int, rank: int, epsilon: float) -> None:
        self._context = context
        self.count = count
        self._hidden_size = hidden_size
        self._rank = rank
        self._epsilon = epsilon

    def before(self, sublayer: Sublayer, block: str, part: int, *, adds_update: bool) -> Junction:
        sublayer.release_norm()
        return self._make(f"{block}.{('attn', 'mlp')[part]}_hyper_connection", adds_update, injects=True)

    def before_head(self, head: Head, *, adds_update: bool) -> Junction:
        head.release_norm()
        return self.read_out(head.final_norm.name.removesuffix(".hc_norm"), adds_update=adds_update)

    def read_out(self, name: str, *, adds_update: bool) -> Junction:
        """A junction that no sublayer follows."""
        return self._make(name, adds_update, injects=False)

    def only_adding(self) -> Junction:
        return self._norm(None, True)

    def _norm(self, norm: RmsNorm | None, adds_update: bool) -> "_StreamNorm":
        spec = StreamNormSpec(
            streams=self.count,
            hidden_size=self._hidden_size,
            dtype=self._context.dtype,
            residual_dtype=self._context.residual_dtype,
            adds_update=adds_update,
            rank=self._rank,
            norm=norm.spec if norm else None,
        )
        return _StreamNorm(self._context, spec, norm)

    def _make(self, name: str, adds_update: bool, *, injects: bool) -> Junction:
        norm = self._norm(RmsNorm(f"{name}.hc_norm", self._epsilon, 1), adds_update)
        return _StreamGate(self._context, name, norm, injects=injects)


class _StreamNorm(Layer):
    """Adds the update, and normalises the streams."""

    spec: StreamNormSpec

    def __init__(self, context: Context, spec: StreamNormSpec, norm: RmsNorm | None) -> None:
        self._norm = norm
        super().__init__(context, spec, [norm.stored(spec.width)] if norm else [])

    def load(self, reader: Reader, kernel: StreamNormKernel) -> None:
        self._kernel = kernel
        self._packed = kernel.pack(self._norm.read(reader, self.spec.width) if self._norm else None)

    def __call__(self, streams: Tensor, update: Tensor, gates: Tensor | None) -> tuple[Tensor, None]:
        return self._kernel(streams, update, gates if self.spec.adds_update else None, self._packed), None


class _StreamGate(Layer):
    """A whole junction. If it `injects`, its logits also say how much of the next update each stream takes."""

    spec: StreamGateSpec

    def __init__(self, context: Context, name: str, norm: _StreamNorm, *, injects: bool) -> None:
        self._norm = norm
        streams, width, rank = norm.spec.streams, norm.spec.width, norm.spec.rank
        weights = [Stored(f"{name}.input_mix_weight_down.weight", (rank, width))]
        if injects:
            weights.append(Stored(f"{name}.block_inject_weight.weight", (streams, width)))
        self._down = Linear(context, weights, usually_dense=True)
        spec = StreamGateSpec(
            streams=streams,
            hidden_size=norm.spec.hidden_size,
            rank=rank,
            logits=self._down.spec.out_features,
            dtype=context.dtype,
        )
        super().__init__(context, spec, [Stored(f"{name}.input_mix_weight_up.weight", (width, rank))])

    def load(self, reader: Reader, kernel: StreamGateKernel) -> None:
        self._kernel = kernel
        self._up = reader.read(self.stored, self.spec.dtype)

    def __call__(self, streams: Tensor, update: Tensor, gates: Tensor | None) -> tuple[Tensor, Tensor]:
        normed, _ = self._norm(streams, update, gates)
        logits = self._down(normed)
        return self._kernel(normed, logits, self._up), logits
