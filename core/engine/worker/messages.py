"""The messages between the frontend and the ranks."""

import operator
from collections.abc import Iterable, Mapping
from itertools import accumulate, pairwise
from typing import Any

import msgspec
from msgspec.structs import replace

from engine.config.lora import AdapterBase
from engine.config.options import Options
from engine.config.parallel import RankInfo
from engine.config.pooling import Pooling
from engine.scheduler.request import Request, Update
from engine.scheduler.stats import Stats
from engine.scheduler.step import Step
from engine.worker.calls import AnyCall, Done
from engine.worker.distributed.store import StoreAddress
from engine.worker.structured.rules import TokenRules
from engine.worker.structured.vocabulary import Vocabulary


class Start(msgspec.Struct, tag=True):
    options: Options
    rank_info: RankInfo
    store: StoreAddress | None
    """None on a single host, if no other rank steps with this one."""
    capture_failure: str | None = None
    """Why the launch before this one failed, if that was during graph capture."""


class Submit(msgspec.Struct, tag=True):
    """New requests. What the choices of one API request share is sent, and held, only once."""

    requests: list[Request]
    """An empty prompt stands for the one before it, with its pictures."""
    repeats: frozenset[int] = frozenset()
    """The ids of those whose stop tokens, grammar, bias and banned tokens are those of the request before."""
    rules: list[tuple[TokenRules, list[int]]] = []
    """Each with the ids of its requests."""

    @classmethod
    def pack(cls, requests: list[Request], rules: Mapping[int, TokenRules] | None = None) -> "Submit":
        packed, repeats = requests[:1], set()
        for before, request in pairwise(requests):
            if all(map(operator.is_, _shared(before), _shared(request))):
                repeats.add(request.id)
                request = _with_shared(request, frozenset(), None, None, [])
            is_twin = request.prompt is before.prompt and request.images == before.images
            packed.append(replace(request, prompt=[], images=[]) if is_twin else request)
        groups: dict[int, tuple[TokenRules, list[int]]] = {}
        for request in requests:
            if rules and (own := rules.get(request.id)):
                groups.setdefault(id(own), (own, []))[1].append(request.id)
        return cls(packed, frozenset(repeats), list(groups.values()))

    def unpack(self) -> Iterable[Request]:
        def restore(before: Request, request: Request) -> Request:
            if request.id in self.repeats:
                request = _with_shared(request, *_shared(before))
            return request if request.prompt else replace(request, prompt=before.prompt, images=before.images)

        return accumulate(self.requests, restore)


def _shared(request: Request) -> tuple[Any, Any, Any, Any]:
    return request.stop_tokens, request.grammar, request.sampling.logit_bias, request.sampling.banned


def _with_shared(request: Request, stop_tokens: Any, grammar: Any, logit_bias: Any, banned: Any) -> Request:
    sampling = replace(request.sampling, logit_bias=logit_bias, banned=banned)
    return replace(request, stop_tokens=stop_tokens, grammar=grammar, sampling=sampling)


def pack_step(step: Step) -> Step:
    """The step for followers, in which an empty `logit_bias` stands for the previous admission's bias and bans."""
    admissions = step.admissions[:1]
    for before, admission in pairwise(step.admissions):
        earlier, own = before.sampling, admission.sampling
        if (own.logit_bias or own.banned) and own.logit_bias is earlier.logit_bias and own.banned is earlier.banned:
            admission = replace(admission, sampling=replace(own, logit_bias={}, banned=[]))
        admissions.append(admission)
    return replace(step, admissions=admissions) if len(admissions) > 1 else step


def unpack_step(step: Step) -> Step:
    for index, admission in enumerate(step.admissions):
        if index and admission.sampling.logit_bias == {}:
            earlier = step.admissions[index - 1].sampling
            sampling = replace(admission.sampling, logit_bias=earlier.logit_bias, banned=earlier.banned)
            step.admissions[index] = replace(admission, sampling=sampling)
    return step


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class Heartbeat(msgspec.Struct, tag=True):
    """Sent every second by a thread of each rank, however slow its work."""

    activity: str | None = None
    """Set while the rank does something that has a time limit."""
    overdue: bool = False
    limit: float = 0
    """In seconds."""


class Capturing(msgspec.Struct, tag=True):
    """Graph capture begins. If a rank fails between this and `Ready`, it is worth starting again without graphs."""

    done: bool = False
    """True when a trial capture, before the weights load, has ended on every rank. A failure is then final again."""


class Loaded(msgspec.Struct):
    """The size of a rank's weights, and the time from opening their files until its kernels had packed them."""

    nbytes: int
    seconds: float

    @property
    def gigabytes_per_second(self) -> float:
        return self.nbytes / self.seconds / 1e9


class Pooled(msgspec.Struct):
    """What the frontend must know of a model that embeds or scores."""

    settings: Pooling
    size: int
    """Of a vector."""
    pair_template: str | None


class Ready(msgspec.Struct, tag=True):
    max_length: int
    vocab_size: int
    stats: Stats
    loaded: Loaded | None = None
    """None for dummy weights."""
    why_no_images: str | None = "this model has no vision tower"
    """None if it takes images."""
    max_image_features: int = 0
    """The most that one picture may have."""
    pooled: Pooled | None = None
    adapter_base: AdapterBase | None = None
    """None without --enable-lora."""


class Failed(msgspec.Struct, tag=True):
    message: str
    expected: bool = True
    """Otherwise it is a traceback, which may only be the echo of another rank's death."""


class Updates(msgspec.Struct, tag=True):
    updates: list[Update]
    stats: Stats


ToWorker = Start | Submit | Abort | Vocabulary | AnyCall
FromWorker = Heartbeat | Capturing | Ready | Failed | Updates | Done
