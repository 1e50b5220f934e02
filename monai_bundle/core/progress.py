"""Progress reporting for long loops."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class ProgressCallback(Protocol):
    """Yields `items` unchanged, and may display how many have been consumed."""

    def __call__[T](self, items: Sequence[T], description: str, /) -> Iterable[T]: ...


def ignore_progress[T](items: Sequence[T], description: str, /) -> Iterable[T]:
    """Return `items` without displaying progress."""
    return items
