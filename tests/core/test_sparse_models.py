"""DeepSeek-V3.2, GLM-5 and MiniMax-M3 on the reference plugin, against transformers."""

import pytest

from support import frontier
from support.sparse_models import TINY


@pytest.fixture(scope="module", params=TINY)
def source(request, tmp_path_factory):
    return frontier.Described(TINY[request.param], tmp_path_factory.mktemp(request.param))


def test_alone_batched_chunked_cached_and_preempted(source):
    frontier.check_scheduling(source)


def test_rejected_drafts(source):
    frontier.check_drafts(source)
