"""Progress bars and notices, on standard error."""

import sys
from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


def track(items: Iterable[T], label: str, quiet: bool, total: int | None = None) -> Iterable[T]:
    """Show a bar with the time left, once the loop has lasted two seconds."""
    return tqdm(items, desc=label, total=total, disable=quiet, delay=2, mininterval=0.5, leave=False)


def say(message: str, quiet: bool) -> None:
    if not quiet:
        tqdm.write(message, file=sys.stderr)
