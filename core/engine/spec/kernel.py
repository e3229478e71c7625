"""What all operations share: the spec that asks, and the kernel or refusal that answers."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, Literal, Self, TypeVar

import msgspec

Phase = Literal["prefill", "decode", "verify"]


class Spec(msgspec.Struct, frozen=True, kw_only=True, tag=True):
    """One operation as one rank sees it. Plain data: layers with equal specs share a kernel."""

    last_base_field: ClassVar[str | None] = None
    """The last field that every kernel must honour. Later ones are features: see `Kernel.features`. None: all."""

    def describe(self) -> str:
        """Its line in the plan."""
        raise NotImplementedError

    @property
    def token_bytes(self) -> int:
        """The size of the widest activation that one token needs."""
        return 0


def features_in_use(spec: msgspec.Struct) -> Iterator[tuple[str, object]]:
    """The features that are not at their defaults, with their values. A nested one is named as in `routing.bias`."""
    is_base = True
    for field in msgspec.structs.fields(spec):
        value = getattr(spec, field.name)
        if not is_base:
            if value != field.default:
                yield field.name, value
        elif isinstance(value, msgspec.Struct):
            yield from ((f"{field.name}.{name}", inner) for name, inner in features_in_use(value))
        if field.name == getattr(spec, "last_base_field", None):
            is_base = False


class Refusal(msgspec.Struct, frozen=True):
    """A plugin's reason for not running an operation. The plan prints it."""

    name: str
    reason: str


class Tunable(msgspec.Struct, frozen=True):
    """A setting that `engine tune` may vary. Only the kernel reads its choices, which are stored as they are."""

    name: str
    tokens: int
    """A number of tokens at which the setting is used, and so can be timed."""
    choices: tuple[str, ...]
    """The choices next to the present one. The search then asks the best one's kernel for its neighbours."""


S = TypeVar("S", bound=Spec)


class Kernel(Generic[S]):
    """An implementation of one spec. Making one must be cheap, and must not touch the device."""

    name: str
    priority: int = 100
    """The highest is chosen. The reference has 0 and the bundled families 100."""
    features: tuple[str, ...] = ()
    """The spec's features that it honours. It is refused for a spec in which any other is not at its default."""
    phases: tuple[Phase, ...] = ("prefill", "decode")
    """For attention: the rows that it takes. Other kernels on its cache layout take the rest. See also `verifies`."""
    capturable: bool = True
    """Whether a graph can replay it: no synchronisation, and no branch on data that changes."""
    captures_prefill: bool = False
    """Whether a graph can replay it in a step with prompt tokens. Attention then gets a `Batch` with `counts`."""
    tolerance: float = 0
    """The error that the self-test allows it, relative to a row's largest value, if that is more than the usual."""
    rounds_inputs: bool = False
    """Whether it rounds activations to FP8, as `WeightFormat.fp8_inputs` allows. The self-test expects that error."""
    verifies: bool = False
    """Whether it takes the verify phase, which a spec with `drafts` has."""
    workspace_bytes: int = 0
    """The most scratch memory that a call allocates, apart from what grows with its tokens."""
    variants: tuple[int, ...] = (1,)
    """For each compiled form of this kernel, the smallest number of tokens that launches it."""

    def __init__(self, spec: S) -> None:
        self.spec = spec

    def describe(self) -> str:
        """Its settings, such as tiles. When this changes, the self-test runs again."""
        return ""

    def takes(self, phase: Phase) -> bool:
        """Whether it takes that phase's rows, by `phases` and `verifies`."""
        return self.verifies if phase == "verify" else phase in self.phases

    def prepare(self, batch: Any) -> Any:
        """Metadata that all its layers share in one step. `__call__` gets it from `batch.prepared(self)`."""
        return None

    def tunables(self) -> Sequence[Tunable]:
        """The settings that `engine tune` may vary."""
        return ()

    def with_tuning(self, choices: Mapping[str, str]) -> Self:
        """A kernel like this one, with these choices for the named settings. Raises ValueError for unknown ones."""
        raise ValueError("it has no settings")


class Norm(msgspec.Struct, frozen=True):
    """RMS norm: x / sqrt(mean(x²) + epsilon) × weight, in fp32. The weight is given in fp32."""

    last_base_field: ClassVar[str] = "epsilon"
    epsilon: float


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
