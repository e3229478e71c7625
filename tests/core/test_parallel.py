import pytest

from engine.layers.parallel import Parallel


@pytest.mark.parametrize(("heads", "kv_heads"), [(32, 8), (9, 3), (8, 1), (8, 8)])
@pytest.mark.parametrize("size", [1, 2, 3, 6, 8])
def test_each_head_is_on_one_rank_with_its_kv_head(heads, kv_heads, size):
    shares = [Parallel(rank, size).share_heads(heads, kv_heads) for rank in range(size)]
    assert [head for own, _ in shares for head in own] == list(range(heads))
    for own, kv in shares:
        assert {head // (heads // kv_heads) for head in own} == set(kv)
