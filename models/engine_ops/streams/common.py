"""What the operations on streams share."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

from engine.plugin import MismatchError, Op, Phase, Random, Spec, require_close


class StreamsSpec(Spec, frozen=True, kw_only=True):
    """The fields of an operation that may add an update to the streams, in place. It then leaves the update zeroed."""

    streams: int
    hidden_size: int
    dtype: torch.dtype
    """The model's."""
    residual_dtype: torch.dtype
    """Of the streams and of the update."""
    adds_update: bool

    @property
    def width(self) -> int:
        return self.streams * self.hidden_size

    @property
    def token_bytes(self) -> int:
        return self.width * self.residual_dtype.itemsize


S = TypeVar("S", bound=StreamsSpec)


class StreamsOp(Op[S]):
    """An operation that is called as (streams, update, gates, weights), and may change the first three."""

    token_arguments = 3

    @abstractmethod
    def gates_and_weights(self, spec: S, tokens: int, random: Random) -> tuple[Tensor, Any]:
        """Examples of the last two arguments."""

    def _arguments(self, spec: S, tokens: int, random: Random) -> tuple[Tensor, Tensor, Tensor, Any]:
        spread = 1 if spec.residual_dtype == spec.dtype else 1e5  # a wider residual holds what `dtype` cannot
        streams = random(tokens, spec.width, dtype=spec.residual_dtype, spread=spread)
        update = random(tokens, spec.hidden_size, dtype=spec.residual_dtype, spread=spread)
        return streams, update, *self.gates_and_weights(spec, tokens, random)

    def example(self, kernel: Any, tokens: int, random: Random) -> Callable[[], Tensor]:
        *tensors, weights = self._arguments(kernel.spec, tokens, random)
        return partial(kernel, *tensors, kernel.pack(weights))

    def compare(self, kernel: Any, tokens: int, phases: Sequence[Phase], device: torch.device) -> None:
        spec = kernel.spec
        expected_streams, _, expected_gates, _ = arguments = self._arguments(spec, tokens, Random(device))
        reference: Any = self.reference(spec, None)
        expected = reference(*arguments)
        streams, update, gates, weights = self._arguments(spec, tokens, Random(device))
        result = kernel(streams, update, gates, kernel.pack(weights))
        require_close("result", result, expected, spec.dtype, kernel.tolerance)
        require_close("streams", streams, expected_streams, spec.dtype, kernel.tolerance)
        require_close("gates", gates, expected_gates, spec.dtype, kernel.tolerance)
        if spec.adds_update and update.any():
            raise MismatchError("it did not leave the update zeroed")


def case_fields(dtype: torch.dtype) -> dict[str, Any]:
    """What the kit's cases have in common."""
    residual_dtype = torch.float32 if dtype == torch.float16 else dtype
    return {"streams": 4, "hidden_size": 72, "dtype": dtype, "residual_dtype": residual_dtype}
