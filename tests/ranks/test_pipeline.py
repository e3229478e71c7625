"""What one pipeline stage sends to the next."""

from types import SimpleNamespace

import pytest
import torch

from engine.layers import Parallel
from engine.worker.pipeline import receive_from_previous_stage, send_to_next_stage


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
@pytest.mark.parametrize("shape", [(1, 9), (5, 64), (3, 10)])
def test_the_hidden_states_cross_once_and_arrive_whole(ranks, shape):
    hidden_states, sent = torch.randn(shape), []
    for rank in range(ranks):
        send_to_next_stage(Parallel(rank, ranks, 0, 2, collectives=SimpleNamespace(send=sent.append)), hidden_states)
    assert sum(map(len, sent)) < hidden_states.numel() + ranks
    for rank, share in enumerate(sent):
        peers = SimpleNamespace(
            receive=lambda out, share=share: out.copy_(share),
            all_gather=lambda own, rank=rank: [*sent[:rank], own, *sent[rank + 1 :]],
        )
        received = torch.zeros(shape)
        receive_from_previous_stage(Parallel(rank, ranks, 1, 2, collectives=peers), received)
        assert torch.equal(received, hidden_states)
