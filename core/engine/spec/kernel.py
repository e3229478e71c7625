"""What all operations share: the spec that asks, and the kernel or refusal that answers."""

from collections.abc import Mapping, Sequence
from typing import Generic, Self, TypeVar

import msgspec


class Spec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """One operation as one rank sees it. Plain data: layers with equal specs share a kernel."""

    def describe(self) -> str:
        raise NotImplementedError

    @property
    def token_bytes(self) -> int:
        """The widest activation that one token needs."""
        return 0


class Refusal(msgspec.Struct, frozen=True):
    """A plugin's reason for not running an operation. The plan prints it."""

    name: str
    reason: str


class Tunable(msgspec.Struct, frozen=True):
    """A setting that `engine tune` may vary. Only the kernel reads its choices, which are stored as they are."""

    name: str
    tokens: int
    """A number of tokens at which the setting counts."""
    choices: tuple[str, ...]
    """Those near the present one. The search asks again from the best."""


S = TypeVar("S", bound=Spec)


class Kernel(Generic[S]):
    """An implementation of one spec. Making one must be cheap, and must not touch the device."""

    name: str
    priority: int = 100
    """The highest is chosen. The reference has 0 and the bundled families 100."""
    capturable: bool = True
    """Whether a graph can replay it: no synchronisation, and no branch on data that changes."""
    rounds_inputs: bool = False
    """Whether it rounds activations to FP8, as `WeightFormat.fp8_inputs` allows. The self-test expects that error."""
    verifies: bool = False
    """Whether it takes batches that verify drafts. If not, it is passed over for a spec that has `drafts`."""
    workspace_bytes: int = 0
    """The most scratch memory that a call allocates, apart from what grows with its tokens."""
    variants: tuple[int, ...] = (1,)
    """For each compiled form of this kernel, the smallest number of tokens that launches it."""

    def __init__(self, spec: S) -> None:
        self.spec = spec

    def describe(self) -> str:
        """Its settings, such as tiles. When this changes, the self-test runs again."""
        return ""

    def tunables(self) -> Sequence[Tunable]:
        return ()

    def with_tuning(self, choices: Mapping[str, str]) -> Self:
        """A kernel like this one, with these choices for the named settings. Raises ValueError for unknown ones."""
        raise ValueError("it has no settings")


class Norm(msgspec.Struct, frozen=True):
    """RMS norm: x / sqrt(mean(x²) + epsilon) × weight, in fp32. The weight is given in fp32."""

    epsilon: float


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
