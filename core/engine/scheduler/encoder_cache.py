"""The scheduler's view of the encoder cache, which holds the vision tower's features for recent pictures."""

from collections import OrderedDict

from engine.scheduler.image import PromptImage, images_between
from engine.scheduler.sequence import Sequence
from engine.scheduler.step import Encode, ImageTokens, Step

_Key = tuple[bytes, bytes]  # the salt and the picture's hash


class EncoderCache:
    """Gives each feature a slot, from 1 to `size`, and evicts the pictures that were used least recently.

    Only the step that is being scheduled protects its pictures. The device runs steps in order, so those in flight
    have read their slots before a later one overwrites them. A picture that is evicted too early is encoded again.
    """

    def __init__(self, size: int, step_features: int, *, splits_images: bool) -> None:
        """`size` must hold the largest picture. A step encodes `step_features` at most, or else only one picture."""
        self.splits_images = splits_images
        """Whether a prefill chunk may end inside a picture."""
        self._size = size
        self._step_features = step_features
        self.forget()
        self.begin_step()

    def forget(self) -> None:
        self._free_slots = list(range(self._size, 0, -1))
        self._slots: OrderedDict[_Key, list[int]] = OrderedDict()

    def begin_step(self) -> None:
        self._used: set[_Key] = set()
        self._used_features = 0
        self._encoded_features = 0

    def row_end(self, sequence: Sequence, start: int, end: int) -> int:
        """Where a row from `start` that could run up to `end` has to stop. It is `start` if the row must wait."""
        used, encoded = self._used_features, self._encoded_features
        seen = set(self._used)
        for each in images_between(sequence.request.images, start, end):
            key = _key(sequence, each)
            fits = self.splits_images or each.stop <= end
            if key not in seen:
                seen.add(key)
                used += each.num_features
                fits &= used <= self._size
                if key not in self._slots:
                    fits &= not encoded or encoded + each.num_features <= self._step_features
                    encoded += each.num_features
            if not fits:
                return max(each.start, start)
        return end

    def could_stall(self, sequence: Sequence) -> bool:
        """Whether other rows could leave a sequence no room for the picture that its next token belongs to."""
        start = sequence.num_computed_tokens
        return any(
            not self.splits_images or _key(sequence, each) not in self._slots
            for each in images_between(sequence.request.images, start, start + 1)
        )

    def add_row(self, sequence: Sequence, start: int, end: int, step: Step) -> None:
        """Adds to the step what a row needs for its image tokens. `row_end` must have allowed it."""
        images = images_between(sequence.request.images, start, end)
        keys = [_key(sequence, each) for each in images]
        for key in filter(self._slots.__contains__, keys):  # first, so that the row's new pictures evict none of these
            self._slots.move_to_end(key)
        for key, each in zip(keys, images, strict=True):
            slots = self._take(key, each, step)
            before = 0  # the features of the runs before
            for position, length in each.runs:
                first, last = max(start - position, 0), min(end - position, length)
                if first < last:
                    own = slots[before + first : before + last]
                    step.image_tokens.append(ImageTokens(sequence.req_index, position + first, own))
                before += length

    def _take(self, key: _Key, placed: PromptImage, step: Step) -> list[int]:
        count = placed.num_features
        if key not in self._used:
            self._used.add(key)
            self._used_features += count
        if key not in self._slots:
            while len(self._free_slots) < count:  # this step's pictures are the most recent, and leave enough
                self._free_slots += self._slots.popitem(last=False)[1]
            self._slots[key] = self._free_slots[-count:]
            del self._free_slots[-count:]
            self._encoded_features += count
            step.encodes.append(Encode(placed.image, self._slots[key]))
        return self._slots[key]


def _key(sequence: Sequence, placed: PromptImage) -> _Key:
    return sequence.request.salt, placed.image.key
