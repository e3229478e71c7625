import pytest

from support import oracle
from support.adapters import ALL, SOME, Adapted, write_adapter


@pytest.fixture(scope="session")
def adapters(tiny, tmp_path_factory):
    """Three adapters of the tiny Qwen3, by name, in one folder."""
    folder = tmp_path_factory.mktemp("adapters")
    settings = {"all": ALL, "some": SOME, "other": ALL | {"r": 16}}
    return {name: write_adapter(folder / name, oracle.load(tiny), own) for name, own in settings.items()}


@pytest.fixture(scope="session")
def judges(tiny, adapters):
    """PEFT on each of them, and under None the base model."""
    return {name: Adapted(tiny, adapters.get(name)).load() for name in (None, *adapters)}
