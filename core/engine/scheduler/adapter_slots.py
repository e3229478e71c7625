"""Which LoRA adapters have a slot on the device, and the requests that wait for one."""

import hashlib

from msgspec.structs import replace

from engine.scheduler.request import Request
from engine.scheduler.sequence import Sequence


def with_adapter_in_salt(request: Request) -> Request:
    """The request with its adapter hashed into its salt. An adapter changes the KV, so only its users share blocks."""
    if not request.adapter:
        return request
    return replace(
        request, salt=hashlib.blake2b(request.adapter + request.salt, digest_size=16, person=b"lora").digest()
    )


class AdapterSlots:
    """The LoRA slots, numbered from 1. A sequence holds one from when it first heads the queue until it finishes.

    A sequence whose adapter finds no slot waits here, without blocking the queue. Adapters get slots first come, first
    served. While any waits, the slot with the fewest holders is drained: it takes no new sequences.
    """

    def __init__(self, slots: int) -> None:
        self._adapters = dict.fromkeys(range(1, slots + 1), b"")
        """By slot, the least recently used first. An idle slot keeps its adapter, which may be wanted again."""
        self._holders = dict.fromkeys(self._adapters, 0)
        self._waiters: dict[bytes, dict[Sequence, None]] = {}
        self._draining = 0

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._waiters.values()))

    def acquire(self, sequence: Sequence) -> bool:
        """Whether the sequence may run. If not, it waits here until `release` returns it."""
        adapter = sequence.request.adapter
        if not adapter or sequence.adapter_slot:
            return True
        slot = self._slot_for(adapter)
        if slot and slot != self._draining:
            self._hold(sequence, slot)
            return True
        self._waiters.setdefault(adapter, {})[sequence] = None
        self._draining = self._draining or self._least_held()
        return False

    def release(self, sequence: Sequence) -> list[Sequence]:
        """Forgets a sequence, whether it holds a slot or waits for one. Returns the waiters that now hold one."""
        adapter = sequence.request.adapter
        if slot := sequence.adapter_slot:
            sequence.adapter_slot = 0
            self._holders[slot] -= 1
            if self._holders[slot]:
                return []
            self._adapters[slot] = self._adapters.pop(slot)
        elif sequence in self._waiters.get(adapter, ()):
            was_first = adapter == next(iter(self._waiters))
            del self._waiters[adapter][sequence]
            if self._waiters[adapter]:
                return []
            del self._waiters[adapter]
            if not was_first:
                return []
        else:
            return []
        return self._grant()

    def _grant(self) -> list[Sequence]:
        """Gives slots to the waiting adapters, and picks the next slot to drain. Returns the sequences that got one.

        It is called only when the first waiting adapter can have a slot or has left, so no drain is abandoned midway.
        """
        granted = []
        for adapter in list(self._waiters):
            if slot := self._slot_for(adapter):
                for sequence in self._waiters.pop(adapter):
                    self._hold(sequence, slot)
                    granted.append(sequence)
        self._draining = self._least_held() if self._waiters else 0
        return granted

    def _slot_for(self, adapter: bytes) -> int:
        """The slot that has the adapter, or else an idle one, or else 0."""
        own = (slot for slot, held in self._adapters.items() if held == adapter)
        idle = (slot for slot in self._adapters if not self._holders[slot])
        return next(own, 0) or next(idle, 0)

    def _least_held(self) -> int:
        return min(self._adapters, key=self._holders.__getitem__)

    def _hold(self, sequence: Sequence, slot: int) -> None:
        self._adapters[slot] = sequence.request.adapter
        self._holders[slot] += 1
        sequence.adapter_slot = slot
