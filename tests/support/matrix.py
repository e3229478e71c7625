"""Which cases CI has time for."""

import pytest


def in_ci(cases, *kept):
    """Parameters for all the cases. Those that are not kept run only with the matrix."""
    assert all(case in cases for case in kept)
    return [
        pytest.param(*case if isinstance(case, tuple) else [case], marks=[pytest.mark.matrix] * (case not in kept))
        for case in cases
    ]
