"""What takes the sampler's place for a model that embeds or scores."""

import numpy as np
import torch
from torch import Tensor

from engine.scheduler.step import Admission, Sampled, Step
from engine.worker.buckets import Bucket
from engine.worker.sampler import Sampler, SamplingMetadata


class NoSampler(Sampler):
    """It only counts the prompts that end in a step. Their rows of logits are their vectors."""

    def __init__(self) -> None:
        self.in_graphs = False
        self.seen = torch.empty(0)

    def admit(self, admission: Admission) -> None:
        pass

    def prepare(self, step: Step, bucket: Bucket | None) -> SamplingMetadata:
        return SamplingMetadata(sum(row.samples for row in step.rows), {}, {}, {}, penalized=False, guided=False)


def read_vectors(vectors: Tensor) -> Sampled:
    """A step's result, from its vectors on the host."""
    rows = vectors.numpy()
    tokens = np.where(np.isfinite(rows).all(axis=1), 0, -1)
    return Sampled(tokens.tolist(), vectors=[row.tobytes() for row in rows])
