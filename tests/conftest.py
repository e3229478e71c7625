import os
import sys

import pytest
import torch
from huggingface_hub import constants

# Triton reads this when it is imported. Without a GPU, the kernel tests run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
    import triton

    # Some tests unset the variable. A kernel that was first imported meanwhile could never be interpreted.
    triton.knobs.runtime.interpret = True
torch.backends.cudnn.allow_tf32 = False  # or the oracle's convolutions are not fp32 on a GPU
pytest.register_assert_rewrite("support")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup():
    """Fixtures and tests get the same random numbers in every run, whichever tests came before."""
    torch.manual_seed(0)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_call():
    torch.manual_seed(0)


@pytest.fixture(scope="session", autouse=True)
def _own_caches(tmp_path_factory):
    """Verdicts from earlier runs must not stand in for self-tests. Downloaded models stay where they are."""
    os.environ["HF_HOME"] = constants.HF_HOME
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already occupy every core
        os.environ["OMP_NUM_THREADS"] = "1"
        torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def _own_plugins():
    """Made-up plugins share their names, so one that stayed imported would stand in for the next test's."""
    yield
    for name in [name for name in sys.modules if name.startswith("plugin_")]:
        del sys.modules[name]


@pytest.fixture
def one_core():
    """Compiling starts a child for each core, and a child takes seconds to start. The other cores are busy anyway."""
    cores, worker = sorted(os.sched_getaffinity(0)), os.environ.get("PYTEST_XDIST_WORKER")
    if worker and len(cores) == int(os.environ["PYTEST_XDIST_WORKER_COUNT"]):
        os.sched_setaffinity(0, [cores[int(worker.removeprefix("gw")) % len(cores)]])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A tiny Qwen3 checkpoint, with a tokenizer of single bytes."""
    from support.checkpoints import write_checkpoint

    return write_checkpoint(tmp_path_factory.mktemp("qwen3"), "Qwen3")
