"""The short form of tests/soak.py, and tests/soak_limits.py."""

import pytest

import soak
import soak_limits
from support.servers import serve


def test_every_request_gets_what_it_gets_alone_and_nothing_is_left(tiny):
    with serve(tiny, *soak.FLAGS) as server:
        figures, faults = soak.soak(server, 300, stall_seconds=0.5)
    assert not faults
    assert len(figures["outcomes"]) == len(soak.MANNERS)
    assert figures["num_preemptions"] > 0
    assert figures["prefix_cache_hits"] > 0


@pytest.mark.matrix
def test_no_request_within_the_limits_holds_up_a_stream(tmp_path):
    with serve(soak_limits.write_model(tmp_path), *soak_limits.FLAGS) as server:
        _, faults = soak_limits.soak_limits(server)
    assert not faults
