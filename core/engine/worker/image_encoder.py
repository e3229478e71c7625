"""Runs the vision tower between steps, and keeps its features in the encoder cache on the device."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.model.layers.tower import Tower
from engine.planner.plan import Plan, launched_variants
from engine.planner.vision import PlannedVision
from engine.scheduler.step import Encode
from engine.spec.examples import Random
from engine.utils.errors import EngineError
from engine.worker.staging import upload, upload_bytes


def cache_bytes(plan: Plan) -> int:
    """The size of a rank's encoder cache."""
    if not (plan.vision and plan.vision.tower):
        return 0
    embedding = plan.model.embedding
    feature = plan.vision.tower.depth * embedding.hidden_size * embedding.dtype.itemsize
    return (1 + plan.vision.cache_slots(plan.token_budget)) * feature


class ImageEncoder:
    """One rank's tower and encoder cache. The scheduler's `EncoderCache` decides what is in which slot."""

    def __init__(self, plan: Plan, vision: PlannedVision, tower: Tower, device: torch.device) -> None:
        self._plan = plan
        self._vision = vision
        self._tower = tower
        embedding = plan.model.embedding
        slots = 1 + vision.cache_slots(plan.token_budget)
        self.cache = torch.empty(slots, tower.depth, embedding.hidden_size, dtype=embedding.dtype, device=device)
        self.cache[0] = 0  # for text and padding

    def encode(self, encodes: Sequence[Encode]) -> None:
        parallel, cache = self._plan.parallel, self.cache
        sizes = [len(each.slots) for each in encodes]
        owners = _owners(sizes, parallel.size) if self._vision.whole else [parallel.rank] * len(sizes)
        features = cache.new_zeros(sum(sizes), *cache.shape[1:])
        for (image, _), own, owner in zip(encodes, features.split(sizes), owners, strict=True):
            if owner == parallel.rank:
                pixels = upload_bytes(image.pixels, cache.device).view(image.shape)
                own.view(len(own), -1).copy_(self._tower(pixels, image.grid))
        if self._vision.whole:
            parallel.all_reduce(features)  # exact: all ranks but one add zeros
        slots = [slot for each in encodes for slot in each.slots]
        cache.index_copy_(0, upload(slots, cache.device, torch.int64), features)

    def features(self, slots: Tensor) -> Tensor:
        """`Batch.image_features`, from each token's slot."""
        return self.cache.index_select(0, slots)

    def warm_up(self) -> None:
        """Launches every compiled form of the tower's kernels, and then the whole tower on a small picture."""
        plan, device = self._plan, self.cache.device
        for spec in dict.fromkeys(layer.spec for layer in self._vision.layers if layer.spec):
            for tokens in launched_variants(plan, spec):
                plan.operations[spec].op.example(plan.kernel(spec), tokens, Random(device))()
        if device.type == "meta":
            return
        processor = self._vision.processor
        pixels, grid = processor.smallest()
        shape = tuple(self._tower(torch.tensor(pixels, device=device), grid).shape)
        if shape != (expected := (processor.num_features(grid), self.cache[0].numel())):
            raise EngineError(f"The vision tower returned {shape}, not {expected}. Pass --language-model-only.")


def _owners(sizes: Sequence[int], ranks: int) -> list[int]:
    """The rank that encodes each picture: the largest first, each to the rank with the least work."""
    loads = [0] * ranks
    owners = [0] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        owners[index] = loads.index(min(loads))
        loads[owners[index]] += sizes[index]
    return owners
