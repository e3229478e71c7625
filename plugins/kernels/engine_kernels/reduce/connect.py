"""Sets the peer-to-peer all-reduce up: shares the inboxes, tests it against the group's backend, and times both.

Every rank runs this in lockstep. After each stage that can fail on just one, they agree on whether to go on.
"""

import hashlib
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from torch import Tensor

from engine.plugin import Random, ReduceSpec, ReduceWeights, TensorParallelGroup, require_close
from engine_kernels.reduce.ipc import IpcMemory
from engine_kernels.reduce.peer import Inbox, PeerAllReduce

Algorithm = Literal["backend", "one-shot", "two-shot"]
Run = Callable[[Algorithm, Tensor, Tensor, ReduceWeights], Tensor]
T = TypeVar("T")

_ALGORITHMS: tuple[Algorithm, ...] = ("backend", "one-shot", "two-shot")
_REASON_BYTES = 200
_ROUNDS = 3  # so that each slot is used again, with other data
_TIMED_CALLS = 20
_HEAD_START = 20_000_000  # GPU cycles, in which the host queues the timed calls


class UnusableError(Exception):
    """Why the group's backend is used instead. Every rank raises it at the same point."""


class Connection:
    """One rank's set-up. Tests replace its memory, its sizes and its timing."""

    # A poll takes about a microsecond. While serving, a rank may be held up by a compile or a graph capture.
    test_polls = 2**22
    serving_polls = 2**27

    def __init__(self, spec: ReduceSpec, group: TensorParallelGroup, device: torch.device) -> None:
        self.spec = spec
        self.group = group
        self.device = device
        self._memory: Any = None

    def inbox(self) -> Inbox:
        return Inbox.of(self.spec)

    def allocate(self, nbytes: int) -> Any:
        return IpcMemory(nbytes, self.device)

    def require_peers(self) -> None:
        """Refuses ranks that are not on GPUs of their own in one host."""
        if self.device.type != "cuda":
            raise UnusableError("the ranks are on a CPU")
        host = self._together(lambda: Path("/proc/sys/kernel/random/boot_id").read_bytes())
        if len(set(self._gather(hashlib.sha256(host).digest()))) > 1:
            raise UnusableError("the ranks are on several hosts")
        gpu: Any = torch.cuda.get_device_properties(self.device)
        place = repr((gpu.uuid, gpu.pci_domain_id, gpu.pci_bus_id, gpu.pci_device_id)).encode()
        if len(set(self._gather(hashlib.sha256(place).digest()))) < self.group.size:
            raise UnusableError("ranks share a GPU")

    def open(self) -> PeerAllReduce:
        """Exchanges the inboxes, and loads the kernel."""
        spec = self.spec
        if spec.dtype.itemsize != 2 or spec.hidden_size % 8:
            raise UnusableError("it needs a 16-bit model whose hidden size is a multiple of 8")
        self.require_peers()
        inbox = self.inbox()

        def allocate() -> None:
            self._memory = self.allocate(inbox.nbytes)

        def open_peers() -> PeerAllReduce:
            rank = self.group.rank
            addresses = [self._memory.address if i == rank else self._memory.open(h) for i, h in enumerate(handles)]
            peer = PeerAllReduce(spec, inbox, rank, addresses, self.device, self.test_polls)
            update, residual, weights = self._example(1, Random(self.device))
            out = torch.empty_like(residual, dtype=spec.dtype) if spec.norm else None
            peer(update, residual, weights, out, two_shot=False, tokens=0)
            return peer

        self._together(allocate)
        handles = self._gather(self._memory.handle)
        return self._together(open_peers)

    def choose(self, peer: PeerAllReduce, run: Run) -> dict[int, Algorithm]:
        """The fastest algorithm up to each power of two of tokens, once all have agreed with the backend there."""
        chosen = {}
        random = Random(self.device)
        for tokens in (2**power for power in range(peer.inbox.max_tokens.bit_length())):
            for _ in range(_ROUNDS):
                update, residual, weights = self._example(tokens, random)
                expected = run("backend", update.clone(), residual.clone(), weights)
                for algorithm in _ALGORITHMS[1:]:
                    call = partial(run, algorithm, update.clone(), residual.clone(), weights)
                    self._together(partial(self._require_same, peer, call, expected))
            calls = {each: partial(run, each, update, residual, weights) for each in _ALGORITHMS}
            chosen[tokens] = self.fastest(calls, tokens)
        self._together(partial(_require_all_present, peer))
        if set(chosen.values()) == {"backend"}:
            raise UnusableError("it is slower at every size")
        peer.polls = self.serving_polls
        return chosen

    def fastest(self, calls: Mapping[Algorithm, Callable[[], Tensor]], tokens: int) -> Algorithm:
        """By the GPU's time on the slowest rank. The host's time is left out, as it is in a graph."""
        milliseconds = []
        for call in calls.values():
            start = torch.cuda.Event(enable_timing=True)
            end = torch.cuda.Event(enable_timing=True)
            torch.cuda._sleep(_HEAD_START)
            call()  # brings the ranks into step
            start.record()
            for _ in range(_TIMED_CALLS):
                call()
            end.record()
            end.synchronize()
            milliseconds.append(start.elapsed_time(end))
        slowest = torch.stack(self.group.all_gather(torch.tensor(milliseconds, device=self.device))).amax(0)
        return list(calls)[int(slowest.argmin())]

    def close(self) -> None:
        """Gives the memory back, after an `UnusableError`."""
        self._together(lambda: self._memory and self._memory.close_peers())
        self._together(lambda: self._memory and self._memory.free())

    def _example(self, tokens: int, random: Random) -> tuple[Tensor, Tensor, ReduceWeights]:
        """Updates are small integers that differ by rank, so that their sum is exact in any order."""
        spec = self.spec
        updates = random(spec.ranks, tokens, spec.hidden_size, spread=3).round().clamp(-7, 7)
        weights = ReduceWeights(
            random.norm_weight(spec.hidden_size) if spec.post_norm else None,
            random.norm_weight(spec.hidden_size) if spec.norm else None,
            random.norm_weight(1) if spec.residual_scale else None,
        )
        residual = random(tokens, spec.hidden_size, dtype=spec.residual_dtype)
        return updates[self.group.rank].to(spec.residual_dtype, copy=True), residual, weights

    def _require_same(self, peer: PeerAllReduce, call: Callable[[], Tensor], expected: Tensor) -> None:
        got = call().cpu()
        _require_all_present(peer)
        require_close("result", got, expected.cpu(), self.spec.dtype)

    def _gather(self, own: bytes) -> list[bytes]:
        sent = torch.tensor(list(own), dtype=torch.uint8, device=self.device)
        return [bytes(each.tolist()) for each in self.group.all_gather(sent)]

    def _together(self, action: Callable[[], T]) -> T:
        """Runs an action that holds no collective. If it fails on any rank, every rank raises `UnusableError`."""
        reason = ""
        try:
            result = action()
        except Exception as error:
            reason = f"{type(error).__name__}: {error}"
        for rank, sent in enumerate(self._gather(reason.encode()[:_REASON_BYTES].ljust(_REASON_BYTES))):
            if sent.strip():
                raise UnusableError(f"on rank {rank}, {sent.decode(errors='ignore').strip()}")
        return result


def _require_all_present(peer: PeerAllReduce) -> None:
    if peer.missing_rank is not None:
        raise TimeoutError(f"rank {peer.missing_rank}'s data never arrived")
