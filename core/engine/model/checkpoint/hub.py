"""Files from the Hugging Face hub, and what its refusals mean."""

import functools
import re
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, TypeVar

import huggingface_hub
from huggingface_hub import constants, errors
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from engine.model.checkpoint.header import LENGTH_BYTES, Entry, data_start, parse_header
from engine.utils.console import log
from engine.utils.errors import EngineError

_T = TypeVar("_T")
_COMMIT = re.compile(r"[0-9a-f]{40}")
_FILES_AT_ONCE = 8
_SECONDS_OF_AN_OUTAGE = 60  # after which the hub is tried again, as for an adapter that a request names

_probes: dict[str, tuple[float, Exception | None]] = {}
"""By repository: when the hub was last tried, and the error."""


def why_unreachable(name: str) -> Exception | None:
    """The error that keeps the hub out of reach, if any. Without this, its client retries 23 s for each file."""
    when, error = _probes.get(name, (None, None))
    if when is None or (error and time.monotonic() - when > _SECONDS_OF_AN_OUTAGE):
        error = _probe(name)
        _probes[name] = time.monotonic(), error
    return error


def _probe(name: str) -> Exception | None:
    for pause in (0, 1):
        time.sleep(pause)
        try:
            url = huggingface_hub.hf_hub_url(name, "config.json")
            huggingface_hub.get_hf_file_metadata(url, timeout=constants.HF_HUB_ETAG_TIMEOUT)
        except (errors.HfHubHTTPError, errors.HFValidationError, errors.OfflineModeIsEnabled):
            return None  # `download` will meet the same, at once
        except Exception as error:  # the HTTP client's own
            cause = error
        else:
            return None
    log.warning("The hub cannot be reached. Looking for %s in its cache.", name)
    return cause


def resolve(name: str, revision: str | None) -> str | None:
    """The commit that a revision names now. The cache records it too, for a later start without the hub."""
    if revision and _COMMIT.fullmatch(revision):
        return revision
    config = download(name, "config.json", revision)
    return config.parent.name if config else revision


def cached(name: str, file: str, revision: str | None, cache: str | None) -> Path | bool:
    """A file's path in the cache. Otherwise True if the hub must be asked, or False if the commit lacks it."""
    if not revision or not _COMMIT.fullmatch(revision):
        return True  # a branch may have moved
    try:
        found = huggingface_hub.try_to_load_from_cache(name, file, cache, revision)
    except ValueError as error:  # not a valid name
        raise EngineError(_explain(name, file, revision, error)) from None
    return Path(found) if isinstance(found, str) else found is None


def download(
    name: str, file: str, revision: str | None, cache: str | None = None, *, needed: bool = False
) -> Path | None:
    """The local path of a hub file, or None if the repository has no such file.

    Without a connection the cache stands for the repository, except for a file that is `needed`.
    """
    if (found := cached(name, file, revision, cache)) is not True:
        return found or None
    cut_off = why_unreachable(name)
    try:
        where: dict[str, Any] = {"revision": revision, "cache_dir": cache, "local_files_only": bool(cut_off)}
        return Path(huggingface_hub.hf_hub_download(name, file, **where))
    except errors.LocalEntryNotFoundError as error:  # the client's word for any failure to ask, a 429 or 503 included
        cause = cut_off or error.__cause__ or error
        not_found = isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404  # from a mirror
        if needed or not (cut_off or not_found or isinstance(cause, errors.OfflineModeIsEnabled)):
            raise EngineError(_explain(name, file, revision, cause)) from None
        if cut_off:
            _warn_of_guess(name, file)
        return None
    except errors.EntryNotFoundError:
        return None
    except Exception as error:  # the HTTP client's own errors come through too
        raise EngineError(_explain(name, file, revision, error)) from None


@functools.cache
def _warn_of_guess(name: str, file: str) -> None:
    log.warning("The cache has no %s of %s. Going on without it.", file, name)


def in_parallel(fetch: Callable[[str], _T], files: Sequence[str]) -> Iterator[tuple[str, _T]]:
    """Fetches several files at once, and yields each as it ends. The first error is raised without waiting."""
    pool = ThreadPoolExecutor(_FILES_AT_ONCE, "download")
    try:
        futures = {pool.submit(fetch, file): file for file in files}
        for future in as_completed(futures):
            yield futures[future], future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def remote_header(name: str, file: str, revision: str | None) -> dict[str, Entry] | None:
    """The header of a safetensors file on the hub. None on any failure, which `download` can retry and explain."""
    if why_unreachable(name):
        return None
    # The hub's own function would read the whole file into memory from a mirror that ignores ranges.
    headers = build_hf_headers(headers={"Range": f"bytes=0-{constants.SAFETENSORS_MAX_HEADER_LENGTH}"})
    beginning = bytearray()
    try:
        url = huggingface_hub.hf_hub_url(name, file, revision=revision)
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        with huggingface_hub.get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            for chunk in response.raise_for_status().iter_bytes():
                beginning += chunk
                end = data_start(beginning) if len(beginning) >= LENGTH_BYTES else LENGTH_BYTES
                if len(beginning) >= end or end > constants.SAFETENSORS_MAX_HEADER_LENGTH:
                    break
        return parse_header(beginning)
    except Exception:
        return None


def _explain(name: str, file: str, revision: str | None, error: BaseException) -> str:
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated. Accept its terms on its page on the hub, then run `hf auth login` or set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision}. Name one of its branches, tags or commits."
    if isinstance(error, errors.HFValidationError):
        return f"{name} is not a folder, nor a hub name, which looks like Qwen/Qwen3-8B. Check the spelling."
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
    if status == 429 or status >= 500:
        return (
            f"The hub answered {status} for {file} of {name}. Try again later; HF_TOKEN raises its rate limits. "
            "HF_HUB_OFFLINE=1 uses only what is in the cache."
        )
    if status in (401, 403, 404) and (file == "config.json" or isinstance(error, errors.RepositoryNotFoundError)):
        return (
            f"{name} is not a folder, and the hub has no such model that you may read. Check the spelling. "
            "A private model needs `hf auth login` or HF_TOKEN."
        )
    if isinstance(error, OSError) and error.errno:
        return f"Cannot store {file} of {name}: {error}. Make room, or point HF_HOME or --download-dir elsewhere."
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0].rstrip(".")
    return (
        f"{name} is not a folder, and the hub did not supply its {file}: {cause}. "
        "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE, or name a folder."
    )
