"""Downloads with checksums, retries, mirrors and a limit on stalled transfers."""

import hashlib
import logging
import math
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from pathlib import Path
from time import monotonic, sleep
from typing import TYPE_CHECKING, BinaryIO, NamedTuple

from ..core.atomic_io import atomic_write
from ..core.errors import DataError

if TYPE_CHECKING:
    from requests import Response

CONNECT_TIMEOUT_SECONDS = 5
READ_TIMEOUT_SECONDS = 30
ATTEMPT_COUNT = 4
INITIAL_BACKOFF_SECONDS = 1
RATE_LIMIT_BACKOFF_SECONDS = 60
"""The delay after a 429 response without a Retry-After header."""
MAX_RETRY_AFTER_SECONDS = 120
THROUGHPUT_WINDOW_SECONDS = 20
MIN_BYTES_PER_SECOND = 10_000
MIRROR_BYTES_PER_SECOND = 300_000
"""A first attempt that is slower than this is abandoned, if a mirror is left to try."""
FAILURE_CACHE_SECONDS = 600
"""How long a failed download is not repeated, so that each job of a sweep does not wait for it."""
_CHUNK_BYTES = 2**16
_TRANSIENT_CLIENT_ERRORS = (HTTPStatus.REQUEST_TIMEOUT, HTTPStatus.TOO_MANY_REQUESTS)

_logger = logging.getLogger(__name__)


class DownloadError(DataError):
    """A file is missing, and downloads are disabled or no server provided it."""


class DownloadSource(NamedTuple):
    """A URL, and the expected hexadecimal digest of its content or None."""

    url: str
    digest: str | None = None
    algorithm: str = "sha256"


class _AttemptError(Exception):
    """One request failed. It may be repeated after `retry_after` seconds, or never if that is infinite."""

    def __init__(self, reason: str, retry_after: float = 0) -> None:
        super().__init__(reason)
        self.retry_after = retry_after


class _Failure(NamedTuple):
    reasons: str
    expiry_time: float


_recent_failures: dict[tuple[Path, tuple[DownloadSource, ...]], _Failure] = {}


def _parse_retry_after(response: "Response") -> float:
    header = response.headers.get("Retry-After", "")
    if header.isdecimal():
        return float(header)
    try:
        return (parsedate_to_datetime(header) - datetime.now(UTC)).total_seconds()
    except (TypeError, ValueError):
        return RATE_LIMIT_BACKOFF_SECONDS if response.status_code == HTTPStatus.TOO_MANY_REQUESTS else 0


def _check_status(response: "Response") -> None:
    status = response.status_code
    if status == HTTPStatus.OK:
        return
    reason = f"HTTP {status} {response.reason}"
    if status < HTTPStatus.INTERNAL_SERVER_ERROR and status not in _TRANSIENT_CLIENT_ERRORS:
        raise _AttemptError(reason, retry_after=math.inf)
    retry_after = _parse_retry_after(response)
    if retry_after > MAX_RETRY_AFTER_SECONDS:
        raise _AttemptError(f"{reason}, retry after {retry_after:.0f} s", retry_after=math.inf)
    raise _AttemptError(reason, retry_after)


def _copy_body(response: "Response", file: BinaryIO, *, min_throughput: float, show_progress: bool) -> None:
    """Write the body to `file`, unless it arrives at less than `min_throughput` bytes per second."""
    from tqdm import tqdm

    window_start = monotonic()
    window_bytes = 0
    total_bytes = response.raw.length_remaining
    # With disable=None, tqdm shows the bar only on a terminal.
    disable = None if show_progress else True
    with tqdm(total=total_bytes, unit="B", unit_scale=True, leave=False, disable=disable) as progress_bar:
        # Unlike read, read1 does not wait for a full chunk, so a slow transfer is measured in time.
        while chunk := response.raw.read1(_CHUNK_BYTES, decode_content=True):
            file.write(chunk)
            progress_bar.update(len(chunk))
            window_bytes += len(chunk)
            elapsed = monotonic() - window_start
            if elapsed < THROUGHPUT_WINDOW_SECONDS:
                continue
            throughput = window_bytes / elapsed
            if throughput < min_throughput and response.raw.length_remaining != 0:
                raise _AttemptError(f"the transfer stalled at {throughput / 1000:.1f} kB/s")
            window_start = monotonic()
            window_bytes = 0


def _fetch_file(source: DownloadSource, path: Path, *, min_throughput: float, show_progress: bool) -> None:
    # Deferred, because most commands download nothing and these imports are slow.
    import requests
    from urllib3.exceptions import HTTPError, ReadTimeoutError

    timeout = (CONNECT_TIMEOUT_SECONDS, READ_TIMEOUT_SECONDS)
    try:
        with path.open("wb") as file, requests.get(source.url, stream=True, timeout=timeout) as response:
            _check_status(response)
            _copy_body(response, file, min_throughput=min_throughput, show_progress=show_progress)
    except (requests.ReadTimeout, ReadTimeoutError) as error:
        raise _AttemptError(f"the transfer stalled for {READ_TIMEOUT_SECONDS} s") from error
    except ValueError as error:
        raise _AttemptError(f"invalid URL or proxy: {type(error).__name__}", retry_after=math.inf) from error
    except requests.RequestException as error:
        raise _AttemptError(f"no connection: {type(error).__name__}") from error
    except HTTPError as error:
        raise _AttemptError("the connection was closed before the end of the file") from error


def _verify_file(source: DownloadSource, path: Path, validate: Callable[[Path], object] | None) -> None:
    if source.digest:
        with path.open("rb") as file:
            if hashlib.file_digest(file, source.algorithm).hexdigest() != source.digest.lower():
                raise _AttemptError("the content fails its checksum", retry_after=math.inf)
    if validate:
        try:
            validate(path)
        except DataError as error:
            raise _AttemptError(
                "the content is not the expected type of file", retry_after=math.inf
            ) from error


def _try_sources(
    sources: Sequence[DownloadSource],
    path: Path,
    *,
    validate: Callable[[Path], object] | None,
    show_progress: bool,
) -> dict[DownloadSource, _AttemptError]:
    """Try `sources` in turn, with exponential back-off. Return the last error of each, or none on success."""
    errors: dict[DownloadSource, _AttemptError] = {}
    for attempt in range(1, ATTEMPT_COUNT + 1):
        for source in sources:
            has_untried_mirror = attempt == 1 and source != sources[-1]
            min_throughput = MIRROR_BYTES_PER_SECOND if has_untried_mirror else MIN_BYTES_PER_SECOND
            try:
                with atomic_write(path) as temporary_path:
                    _fetch_file(
                        source, temporary_path, min_throughput=min_throughput, show_progress=show_progress
                    )
                    _verify_file(source, temporary_path, validate)
                return {}
            except _AttemptError as error:
                errors[source] = error
        sources = [source for source in sources if errors[source].retry_after < math.inf]
        if not sources or attempt == ATTEMPT_COUNT:
            break
        backoff = INITIAL_BACKOFF_SECONDS * 2 ** (attempt - 1)
        delay = max(backoff, *(errors[source].retry_after for source in sources))
        _logger.warning(
            "The download of %s failed (%s). Retrying in %.0f s.", path.name, errors[sources[0]], delay
        )
        sleep(delay)
    return errors


def download_file(
    sources: Sequence[DownloadSource],
    path: Path,
    *,
    is_enabled: bool,
    validate: Callable[[Path], object] | None = None,
    show_progress: bool = True,
) -> None:
    """Download a file to `path`, where it appears only after it is complete and verified.

    Args:
        sources: The original address, followed by any mirrors.
        path: Destination. Missing parent directories are created, and permissions follow the umask.
        is_enabled: The `download` setting.
        validate: Raises `DataError` if the downloaded file is invalid. For sources without a digest.
        show_progress: Whether to show a progress bar if stderr is a terminal.

    Raises:
        DownloadError: `is_enabled` is false, every source failed, or `path` cannot be written.
    """
    remedy = f"Download {sources[0].url} manually and save it as {path}."
    if not is_enabled:
        raise DownloadError(f"{path.name} is missing, and download=false. {remedy}")
    cache_key = (path, tuple(sources))
    failure = _recent_failures.get(cache_key)
    if failure is None or failure.expiry_time < monotonic():
        try:
            errors = _try_sources(sources, path, validate=validate, show_progress=show_progress)
        except OSError as error:
            raise DownloadError(
                f"{path.name} is missing, and cannot be written to {path.parent} ({error.strerror}). "
                "Set data_dir to a writable directory with enough space."
            ) from error
        if not errors:
            return
        reasons = "; on the mirror, ".join(str(error) for error in errors.values())
        failure = _Failure(reasons, expiry_time=monotonic() + FAILURE_CACHE_SECONDS)
        _recent_failures[cache_key] = failure
    raise DownloadError(
        f"{path.name} is missing, and its download failed ({failure.reasons}). Try again later. {remedy}"
    )
