"""Reaching servers: retries, timeouts, caches that are never stale, and waits that Ctrl-C can end."""

import os
import re
import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import TYPE_CHECKING, TypeVar

import rasterio
import rasterio.shutil
from rasterio.env import get_gdal_config

from msi_fill.core.naming import is_on_network, redact
from msi_fill.errors import InputError

if TYPE_CHECKING:
    import requests

T = TypeVar("T")
R = TypeVar("R")

# Each gives way to the user's own setting. Searches and checks follow the same retries and timeouts as pixels.
DEFAULTS = {
    "GDAL_HTTP_MAX_RETRY": 4,
    "GDAL_HTTP_RETRY_DELAY": "0.5",  # seconds, doubled each time
    "GDAL_HTTP_CONNECTTIMEOUT": 10,
    "GDAL_HTTP_LOW_SPEED_TIME": 10,  # seconds of silence, so a slow line may take as long as it needs
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
    "GDAL_HTTP_MULTIRANGE": "SERIAL",  # parallel ranges are neither cached nor retried
    "CPL_VSIL_CURL_CACHE_SIZE": 128 << 20,
}
_BUSY = (429, 500, 502, 503, 504)
_ATTEMPTS = 3  # at a transfer that breaks off, which GDAL doesn't retry
_NEEDS_SIDECARS = re.compile(r"(?i)\.(img|dat|bil|bip|bsq|zarr)\b[^.]*$")  # ENVI's header is a file of its own
_GDAL_ONLY = (
    *(f"GDAL_HTTP_{key}" for key in ("HEADERS", "HEADER_FILE", "BEARER", "USERPWD", "AUTH", "COOKIE", "COOKIEFILE")),
    *("GDAL_HTTP_PROXY", "GDAL_HTTPS_PROXY", "GDAL_HTTP_UNSAFESSL", "GDAL_HTTP_SSLCERT"),
)


_this_thread = threading.local()
_idle: list[SimpleQueue[Callable[[], None]]] = []  # threads are kept, as each has its own open connections
if hasattr(os, "register_at_fork"):  # a child has none of the threads
    os.register_at_fork(after_in_child=_idle.clear)


def _start(job: Callable[[], None]) -> None:
    def serve() -> None:
        _this_thread.in_background = True
        while True:
            inbox.get()()
            _idle.append(inbox)

    try:
        inbox = _idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=serve, name="msi-fill-remote", daemon=True).start()
    inbox.put(job)


def stop_waiting_on(event: threading.Event) -> None:
    """Once the event is set, the calling thread's waits for servers end in a CancelledError."""
    _this_thread.stop = event


def result(future: Future[R]) -> R:
    while not wait([future], 0.2).done:
        if hasattr(_this_thread, "stop") and _this_thread.stop.is_set():
            raise CancelledError
    return future.result()


def in_background(function: Callable[[T], R], items: Iterable[T], at_once: int = 8) -> list[Future[R]]:
    """Call `function` on several items at once, in threads that neither block signals nor delay the exit."""
    waiting: deque[tuple[T, Future[R]]] = deque((item, Future()) for item in items)
    futures = [future for _, future in waiting]

    def work() -> None:
        with suppress(IndexError):
            while True:
                item, future = waiting.popleft()
                try:
                    if future.set_running_or_notify_cancel():
                        future.set_result(function(item))
                except BaseException as error:
                    future.set_exception(error)

    for _ in futures[:at_once]:
        _start(work)
    return futures


def gather(function: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """The results of `in_background`, in order. The first failure is raised, and what hasn't begun is dropped."""
    futures = in_background(function, items)
    try:
        return list(map(result, futures))
    finally:
        for future in futures:
            future.cancel()


def run(read: Callable[[], R], path: str, urls: Sequence[str], name: str, opening: str) -> R:
    """Call `read`, which has GDAL read `path` and so fetch `urls`, and raises InputError if that fails."""
    if not urls:
        return read()
    if not hasattr(_this_thread, "in_background"):  # nothing interrupts GDAL, and the main thread's settings are global
        return gather(lambda _: run(read, path, urls, name, opening), [None])[0]
    settings = dict(DEFAULTS)
    if is_on_network(path) and not _NEEDS_SIDECARS.search(redact(path)):
        settings["GDAL_DISABLE_READDIR_ON_OPEN"] = "EMPTY_DIR"
    with rasterio.Env(**{key: value for key, value in settings.items() if get_gdal_config(key) is None}):
        for url in urls:
            if _openings[url] and opening not in _openings[url]:
                _forget(url)
            _openings[url].add(opening)
        for attempt in range(1, _ATTEMPTS):
            try:
                return read()
            except InputError as error:
                if type(error) is not InputError:  # a finding about the content
                    raise
                _explain(path, name)
            time.sleep((attempt - 1) * _setting("GDAL_HTTP_RETRY_DELAY"))
            for url in urls:
                _forget(url)
        return read()


_openings: defaultdict[str, set[str]] = defaultdict(set)  # for whom this process has fetched each URL


def _forget(url: str) -> None:
    """GDAL keeps a URL's bytes, size and failures for as long as the process lives, unless it is opened like this."""
    with rasterio.Env(CPL_VSIL_CURL_NON_CACHED="/vsi", GDAL_HTTP_MAX_RETRY=0), suppress(Exception):
        rasterio.shutil.exists(url)


def _setting(key: str) -> float:
    return float(get_gdal_config(key, normalize=False) or DEFAULTS[key])  # type: ignore[arg-type]


def timeout() -> tuple[float, float]:
    """The seconds to wait for a connection, and for a byte."""
    return _setting("GDAL_HTTP_CONNECTTIMEOUT"), _setting("GDAL_HTTP_LOW_SPEED_TIME")


def session(retry: bool = True) -> "requests.Session":
    """A session that backs off from a busy server for as long as it asks, within a minute."""
    import requests
    from requests.adapters import HTTPAdapter, Retry

    class Bounded(Retry):
        def parse_retry_after(self, retry_after: str) -> float:
            return min(super().parse_retry_after(retry_after), 60)

    retries = Bounded(
        total=int(_setting("GDAL_HTTP_MAX_RETRY")) * retry,
        connect=1,
        read=1,
        backoff_factor=_setting("GDAL_HTTP_RETRY_DELAY"),
        status_forcelist=_BUSY,
        allowed_methods=None,  # a search is a POST that changes nothing
        raise_on_status=False,
    )
    made = requests.Session()
    made.hooks["response"].append(lambda response, **_: response.raise_for_status())
    for scheme in ("http://", "https://"):
        made.mount(scheme, HTTPAdapter(max_retries=retries))
    return made


@contextmanager
def reporting(name: str) -> Iterator[None]:
    """Turn a failed request into one line, whichever library's exception wraps it."""
    import requests

    try:
        yield
    except Exception as error:
        causes: list[BaseException] = [error]
        while cause := causes[-1].__cause__ or causes[-1].__context__:
            causes.append(cause)
        failure = next((cause for cause in causes if isinstance(cause, requests.RequestException)), None)
        if failure is None:
            raise
        if failure.response is not None:
            why = f"the server answers HTTP {failure.response.status_code} {failure.response.reason}"
        elif any(isinstance(cause, TimeoutError) for cause in causes):
            why = "the server timed out; GDAL_HTTP_LOW_SPEED_TIME sets the seconds to wait"
        else:
            why = f"the connection failed ({' '.join(str(causes[-1]).split())})"
        raise InputError(redact(f"{name} can't be fetched: {why}")) from None


def _ask(url: str, name: str, method: str, retry: bool) -> "requests.Response | None":
    """The headers that come with a file's first byte.

    None where only GDAL can reach the file: in a bucket or an archive, or with GDAL's own credentials or proxy.
    """
    url = url.removeprefix("/vsicurl/")
    if not re.match("https?://", url) or any(map(get_gdal_config, _GDAL_ONLY)):
        return None
    headers = {"Accept-Encoding": "identity"} | ({"Range": "bytes=0-0"} if method == "GET" else {})
    trusted = os.environ.get("GDAL_CURL_CA_BUNDLE") or True
    with reporting(name), session(retry) as connection:
        response = connection.request(method, url, headers=headers, stream=True, timeout=timeout(), verify=trusted)
        response.close()
        return response


def _explain(url: str, name: str) -> None:
    """Raise what is wrong with the server, if anything is. GDAL reports most of it as a corrupt file."""
    response = _ask(url, name, "GET", retry=False)
    if response is not None and response.status_code != 206:
        raise InputError(f"{name} is no raster, or its server doesn't send parts of files; download it first") from None


def stamp(url: str, name: str) -> str | None:
    """The server's word on which version of a file it holds."""
    try:
        response = _ask(url, name, "HEAD", retry=False)
    except InputError:  # a signature may be good for GET alone
        response = _ask(url, name, "GET", retry=True)
    headers: Mapping[str, str] = {} if response is None else response.headers
    version = headers.get("ETag") or headers.get("Last-Modified")
    size = headers.get("Content-Range", headers.get("Content-Length", "")).rpartition("/")[2]
    return version and f"{version} {size}"
