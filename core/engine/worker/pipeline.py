"""Passes hidden states from one pipeline stage to the next.

All ranks of a stage hold the same ones. Each sends only its share to its peer, and the next stage all-gathers them,
so they cross the slow link between hosts once.
"""

import torch
from torch import Tensor

from engine.model.layers.parallel import Parallel


def send_to_next_stage(parallel: Parallel, hidden_states: Tensor) -> None:
    if parallel.collectives:
        values = hidden_states.view(-1)
        size = _share_size(parallel, values)
        # Where the shares do not come out even, the last ones overlap.
        start = min(parallel.rank * size, len(values) - size)
        parallel.collectives.send(values[start : start + size])


def receive_from_previous_stage(parallel: Parallel, out: Tensor) -> None:
    if not parallel.collectives:
        return
    values = out.view(-1)
    if parallel.size == 1:
        parallel.collectives.receive(values)
        return
    size = _share_size(parallel, values)
    own = values.new_empty(size)
    parallel.collectives.receive(own)
    whole_shares, remainder = divmod(len(values), size)
    shares = parallel.all_gather(own)
    torch.cat([*shares[:whole_shares], shares[-1][size - remainder :]], out=values)


def _share_size(parallel: Parallel, values: Tensor) -> int:
    return -(-len(values) // parallel.size)
