import io
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from monai_bundle.frames.jpeg import JpegStream
from testkit import dicom

END = b"\xff\xd9"


@cache
def encode_jpeg(**options):
    """Without the black border, so that every part of the stream holds detail."""
    image = Image.fromarray(dicom.get_frame_pixels()[150:350, 200:440])
    image.save(stream := io.BytesIO(), "JPEG", quality=92, **options)
    return stream.getvalue()


def decode_jpeg(stream):
    return JpegStream.from_bytes(stream).decode()


def clear_spectral_selection(stream):
    start = stream.index(b"\xff\xda") + 11
    return stream[:start] + bytes(3) + stream[start + 3 :]


HARMLESS_FAULTS = {
    "padding before the end": lambda stream: stream[:-2] + bytes(300) + END,
    "garbage before the end": lambda stream: stream[:-2] + bytes(range(1, 20)) + END,
    "bytes after the end": lambda stream: stream + b"\x00trailer",
    "no end marker": lambda stream: stream[:-2] + b"\x00",
    "stray bytes in the header": lambda stream: stream.replace(b"\xff\xdb", b"\x00\x07\xff\xdb", 1),
    "unknown JFIF version": lambda stream: stream.replace(b"JFIF\x00\x01", b"JFIF\x00\x02"),
    "zero spectral selection": clear_spectral_selection,
    "padding before a restart": lambda stream: stream.replace(b"\xff\xd3", bytes(12) + b"\xff\xd3"),
}


@pytest.mark.parametrize("fault", HARMLESS_FAULTS)
def test_decode_ignores_harmless_fault(fault):
    stream = encode_jpeg(restart_marker_rows=1)
    faulty = HARMLESS_FAULTS[fault](stream)
    assert faulty != stream
    np.testing.assert_array_equal(decode_jpeg(faulty), Image.open(io.BytesIO(stream)))


@given(
    st.sampled_from([{}, {"optimize": True}, {"restart_marker_rows": 1}]),
    st.floats(0.1, 0.97),
    st.sampled_from([0, 16, 100_000]),
    st.sampled_from(list(HARMLESS_FAULTS)),
)
def test_decode_rejects_truncation_behind_harmless_fault(options, fraction, padding_count, fault):
    stream = encode_jpeg(**options)
    truncated = stream[: int(fraction * len(stream))] + bytes(padding_count) + END
    with pytest.raises(ValueError, match="JPEG"):
        decode_jpeg(HARMLESS_FAULTS[fault](truncated))


def test_decode_rejects_progressive_stream_without_its_last_scan():
    stream = encode_jpeg(progressive=True)
    np.testing.assert_array_equal(decode_jpeg(stream), Image.open(io.BytesIO(stream)))
    with pytest.raises(ValueError, match="lacks its last scans"):
        decode_jpeg(stream[: stream.rindex(b"\xff\xda")] + END)
