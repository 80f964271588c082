"""Noticing that GDAL failed to write.

rasterio raises nothing when a block compressed on another thread, or anything written on closing, doesn't fit on the
disk. It only logs the failure, at the level INFO, so that is where we listen.
"""

import errno
import logging
import os
import re
import shutil
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

from rasterio._err import CPLE_BaseError
from rasterio.errors import RasterioError

# Others, such as PROJ's complaints about its database, leave the file whole.
_WRITE_FAILURE = re.compile(r"GDAL signalled an error.*(?i:writ(e|ing)|seek|flush|I/?O error|disk|memory)")
_heard = threading.local()


@contextmanager
def checked(path: Path, size: int = 0) -> Iterator[None]:
    """Raise OSError unless there is room for `size` bytes and GDAL writes to `path` without a failure."""
    disk = shutil.disk_usage(path.parent)
    if disk.total and disk.free < size:  # some network drives report no size at all
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    _listen()
    _heard.failures = failures = []
    try:
        yield
    except (RasterioError, CPLE_BaseError) as error:
        failures.append(str(error.__cause__ or error))
    finally:
        _heard.failures = None
    if failures:
        with path.open("ab") as file:  # GDAL drops the system's reason; a write of our own gets it
            file.write(bytes(1 << 20))
        raise OSError(failures[0])


@cache
def _listen() -> None:
    for name in ("rasterio._err", "rasterio._env"):
        logger = logging.getLogger(name)
        logger.setLevel(min(logging.INFO, logger.getEffectiveLevel()))
        logger.addFilter(_note)


def _note(record: logging.LogRecord) -> bool:
    """Passes on only the records that would have been logged without us."""
    failures = getattr(_heard, "failures", None)
    if failures is not None and _WRITE_FAILURE.search(record.getMessage()):
        failures.append(record.getMessage())
    return logging.getLogger("rasterio").isEnabledFor(record.levelno)
