"""A temporary on-disk array for feature maps, 120,000 of which would take 2 GB of memory."""

import os
import tempfile
from collections.abc import Iterable

import numpy as np


class DiskArray:
    """A float16 matrix with `column_count` columns, stored in an unnamed temporary file."""

    def __init__(self, column_count: int) -> None:
        self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 (closed in __del__)
        self._column_count = column_count
        self._row_bytes = 2 * column_count

    def write_rows(self, start: int, rows: np.ndarray) -> None:
        """Write `rows`, each with `column_count` elements, from the row index `start` on."""
        self._file.seek(start * self._row_bytes)
        self._file.write(rows.astype(np.float16).tobytes())

    def read_rows(self, starts: Iterable[int], row_count: int) -> np.ndarray:
        """Return `row_count` rows from each start, of shape (n_starts * row_count, n_columns)."""
        size = row_count * self._row_bytes
        chunks = (os.pread(self._file.fileno(), size, start * self._row_bytes) for start in starts)
        return np.frombuffer(bytearray().join(chunks), np.float16).reshape(-1, self._column_count)

    def __del__(self) -> None:
        self._file.close()
