"""Hashing decoded pixels, to detect exact copies of an image."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import xxhash

from monai_bundle.core.results import Fingerprint
from monai_bundle.frames.loader import load_frames
from monai_bundle.frames.preprocessing import PreprocessedFrame, RejectedFrame

# Endoscopy frames in white light, narrow-band light and dye measure at most 0.44 and at least 0.38.
_MAX_FLAT_FRACTION = 0.7
_MIN_HUE_COHERENCE = 0.3
_MAX_HASHED_FRAMES = 3000


def compute_fingerprint(frames: Sequence[PreprocessedFrame | RejectedFrame]) -> Fingerprint:
    """Return the fingerprint of the frames that `preprocess_file` selected from one file."""
    return Fingerprint(
        digest=_combine_digests(frame.digest for frame in frames),
        frame_digests={frame.number: frame.digest for frame in frames},
        identifying=any(
            isinstance(frame, PreprocessedFrame) and _shows_tissue(frame) for frame in frames
        ),
    )


def hash_all_frames(path: Path) -> str:
    """Return a hash of every frame of the file, or of _MAX_HASHED_FRAMES of a long video."""
    return _combine_digests(frame.digest for frame in load_frames(path, _MAX_HASHED_FRAMES))


def _combine_digests(digests: Iterable[str]) -> str:
    return xxhash.xxh3_128_hexdigest("".join(digests).encode())


def _shows_tissue(frame: PreprocessedFrame) -> bool:
    """Return whether the frame has texture and one dominant hue, which a test card lacks."""
    regions = frame.regions
    rows, columns = regions[:, ::8, :, 1], regions[:, :, ::8, 1]
    flat_fraction = np.maximum(
        (rows[:, :, 1:] == rows[:, :, :-1]).mean((1, 2)),
        (columns[:, 1:] == columns[:, :-1]).mean((1, 2)),
    )
    colours = regions[:, ::16, ::16].reshape(-1, 3).astype(np.float32)
    chroma = colours - colours.mean(1, keepdims=True)
    coherence = np.linalg.norm(chroma.mean(0)) / (np.linalg.norm(chroma, axis=1).mean() + 1e-6)
    return bool(np.median(flat_fraction) < _MAX_FLAT_FRACTION and coherence > _MIN_HUE_COHERENCE)
