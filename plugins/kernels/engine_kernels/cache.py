"""A fallback for Triton's cache of compiled kernels where that cannot be written, as in a read-only container."""

import atexit
import contextlib
import os
import shutil
import tempfile
from pathlib import Path


def ensure_writable(folder: Path) -> str | None:
    """If `folder` is read-only, points Triton at a temporary cache that links to its files, and returns a warning.

    Triton would otherwise fail at the first kernel that the cache lacks.
    """
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder):
            return None
    except OSError as error:
        reason = error.strerror
    fallback = Path(tempfile.mkdtemp(prefix="engine-kernels-"))
    atexit.register(shutil.rmtree, fallback, ignore_errors=True)
    with contextlib.suppress(OSError):
        for file in folder.glob("*/*"):
            if file.name.startswith("__grp__") or file.suffix == ".so":  # a group names its other files in full
                (fallback / file.parent.name).mkdir(exist_ok=True)
                (fallback / file.parent.name / file.name).symlink_to(file.resolve())
    os.environ["TRITON_CACHE_DIR"] = str(fallback)
    return (
        f"Triton's cache, {folder}, cannot be written ({reason}), so what it lacks is compiled at every start. "
        "Set TRITON_CACHE_DIR to a writable folder."
    )
