"""A bound launch is the one that Triton would make, and no kernel gets the build that Triton miscompiles."""

from pathlib import Path

import pytest

import support
from support.checking import run


def check(name, card):
    done = run(Path(support.__file__).with_name("launches.py"), name, card)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize("card", ["mi300x", pytest.param("h200", marks=pytest.mark.matrix)])
def test_a_bound_launch_gets_the_build_and_the_arguments_that_triton_would_give_it(card):
    check("bound_launches_equal_tritons", card)


@pytest.mark.parametrize("card", ["mi300x", pytest.param("mi210", marks=pytest.mark.matrix)])
def test_a_shallow_dot_is_built_without_kpack(card):
    check("no_dot_halves_its_accumulator", card)
