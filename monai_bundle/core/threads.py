"""Thread-based parallelism for code that releases the GIL: decoders, OpenCV and ONNX Runtime."""

from collections.abc import Callable, Iterable, Iterator

from joblib import Parallel, delayed
from threadpoolctl import threadpool_limits


def map_in_threads[A, B](function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Yield `function(item)` for each of `items` in order, using one thread per core."""
    with threadpool_limits(1):
        yield from Parallel(-1, prefer="threads", return_as="generator")(
            delayed(function)(item) for item in items
        )
