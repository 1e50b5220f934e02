"""Output files that hold patient data, and so are accessible to their owner only."""

import os
from pathlib import Path
from typing import BinaryIO


def create_private_file(path: Path) -> BinaryIO:
    """Open `path` for writing with mode 0600. Missing parent directories get mode 0700."""
    for directory in reversed(path.parents):
        if not directory.is_dir():
            directory.mkdir(0o700, exist_ok=True)
    path.unlink(missing_ok=True)  # an existing file would keep its mode
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))
