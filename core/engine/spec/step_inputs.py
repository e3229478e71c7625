"""Step inputs: named buffers that a layer declares, the host fills in every step, and the layer reads on the device."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from engine.spec.image_span import ImageSpan


class StepInput(ABC):
    """A buffer with an entry for each token, or for each row of the batch.

    A layer lists it in `step_inputs`, and reads `batch.inputs[name]`. It travels in the step's one copy to the device,
    and has a fixed address in each graph. Entries for padding are 0. Layers that use the same name share the buffer.
    """

    name: str
    per: Literal["token", "request"] = "token"
    shape: tuple[int, ...] = ()
    """Of one entry."""
    dtype: torch.dtype = torch.int32
    """int32, int64 or float32."""

    def admit(self, req_index: int, images: Sequence[ImageSpan]) -> None:  # noqa: B027
        """Takes note of the request that has `req_index` from now on: of the pictures in its prompt, if any."""

    def admit_pair(self, req_index: int, second_segment: int) -> None:  # noqa: B027
        """Follows `admit`, with the position at which the second text of a cross-encoder's pair begins, or else 0."""

    @abstractmethod
    def values(self, req_indices: NDArray[np.int64], positions: NDArray[np.int64]) -> ArrayLike:
        """The entries for these tokens, or for the rows that start at these positions: [len(positions), *shape].

        It must depend only on its arguments and on what `admit` was told. With speculative decoding, it is asked for
        every position that a row may turn out to have.
        """
