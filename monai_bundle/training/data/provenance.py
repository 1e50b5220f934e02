"""Recognising a bundle's training frames and patients in test data.

A bundle lists one key a line: a frame's exact hash, its similarity hash, or a patient's pseudonym.
"""

import hashlib
from collections.abc import Iterable
from functools import cache

import numpy as np

from monai_bundle.training.data.frame_records import FrameRecord

_SIMILARITY_PREFIX = "similar-"
_BIT_COUNT = 256
# Two vectors differ in a fraction angle / pi of their bits: 16 bits at a correlation of 0.98.
# docs/evidence.md has the measured rates of missed copies and of false matches.
_MAX_DIFFERING_BITS = 20


def list_provenance_keys(records: Iterable[FrameRecord]) -> list[str]:
    """Return the sorted keys of the patients and the usable frames of `records`."""
    keys: set[str] = set()
    for record in records:
        keys |= _get_exact_keys(record)
        if record.summary:
            bits = _compute_similarity_hash(record.summary.thumbnail)
            keys.add(_SIMILARITY_PREFIX + bits.tobytes().hex())
    return sorted(keys)


def find_known_frames(records: Iterable[FrameRecord], keys: Iterable[str]) -> dict[str, str]:
    """Return how each usable frame that matches `keys` does so, by the frame's name."""
    exact_keys = set(keys)
    known_hex = (key for key in exact_keys if key.startswith(_SIMILARITY_PREFIX))
    known_bytes = bytes.fromhex("".join(key.removeprefix(_SIMILARITY_PREFIX) for key in known_hex))
    known_hashes = np.frombuffer(known_bytes, np.uint64).reshape(-1, _BIT_COUNT // 64)

    def describe_match(record: FrameRecord) -> str | None:
        if record.summary is None:
            return None
        if record.image.get_pseudonym() in exact_keys:
            return "its patient is in the training data"
        if _get_exact_keys(record) & exact_keys:
            return "it is a training frame"
        differences = known_hashes ^ _compute_similarity_hash(record.summary.thumbnail)
        if (np.bitwise_count(differences).sum(1) <= _MAX_DIFFERING_BITS).any():
            return "it is nearly identical to a training frame"
        return None

    return {record.name: match for record in records if (match := describe_match(record))}


def compute_data_digest(records: Iterable[FrameRecord]) -> str:
    """Return a hash of the frames and their labels, whatever their paths and their order."""
    lines = sorted(f"{record.frame_digest} {record.image.label}" for record in records)
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()


def _get_exact_keys(record: FrameRecord) -> set[str]:
    keys = {record.image.get_pseudonym()}
    if record.summary:
        keys |= {record.summary.field_of_view_digest, record.image.source_hash}
    return keys - {""}


def _compute_similarity_hash(thumbnail: np.ndarray) -> np.ndarray:
    """Return the signs of fixed random projections (SimHash), packed to the shape (4,)."""
    return np.packbits(_get_projection(len(thumbnail)) @ thumbnail > 0).view(np.uint64)


@cache
def _get_projection(dimension: int) -> np.ndarray:
    # From SHAKE, because NumPy does not promise the same random stream in later versions.
    content = hashlib.shake_128(b"antrum").digest(_BIT_COUNT * dimension)
    return np.frombuffer(content, np.uint8).reshape(_BIT_COUNT, dimension) - np.float32(127.5)
