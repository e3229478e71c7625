"""The short form of tests/soak.py."""

import soak
from support.servers import serve


def test_every_request_gets_what_it_gets_alone_and_nothing_is_left(tiny):
    with serve(tiny, *soak.FLAGS) as server:
        figures, faults = soak.soak(server, 300, stall_seconds=0.5)
    assert not faults
    assert len(figures["outcomes"]) == len(soak.MANNERS)
    assert figures["num_preemptions"] > 0
    assert figures["prefix_cache_hits"] > 0
