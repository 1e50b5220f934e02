"""Stills and cine loops as devices and archives really write them."""

import io
import struct
import tracemalloc
import zlib
from unittest.mock import patch

import imagecodecs
import numpy as np
import pytest
import simplejpeg
from pydicom import uid
from pydicom.encaps import encapsulate, encapsulate_extended
from pydicom.pixels import convert_color_space

from monai_bundle.core.errors import UnreadableImageError
from monai_bundle.core.results import RejectionReason
from monai_bundle.frames.capture_order import read_capture_positions
from monai_bundle.frames.fingerprint import hash_all_frames
from monai_bundle.frames.loader import load_frame, load_frames
from monai_bundle.frames.preprocessing import preprocess_file
from testkit import dicom, requirements
from testkit.dicom import copy_with, encode_dataset, save_dataset
from testkit.processes import run_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PIXELS = dicom.get_frame_pixels()
YBR_PIXELS = convert_color_space(PIXELS, "RGB", "YBR_FULL")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image"


@pytest.fixture(scope="module")
def jpeg_image():
    return dicom.build_study(1)[0]


@pytest.fixture(scope="module")
def raw_image(jpeg_image):
    return dicom.build_uncompressed(jpeg_image, PIXELS)


def assert_reads_as_frame(path, tolerance=0.0):
    assert np.abs(load_frame(path).astype(int) - PIXELS).mean() <= tolerance


def relabel_syntax(content, syntax):
    """Return the baseline JPEG file `content` under `syntax`, which pydicom may not write."""
    old, new = (
        struct.pack("<H", len(value)) + value
        for each in (uid.JPEGBaseline8Bit, syntax)
        for value in [each.encode() + b"\x00" * (len(each) % 2)]
    )
    return content.replace(old, new, 1)


@pytest.mark.parametrize(
    ("colour_space", "options", "tolerance"),
    [
        ("YBR_FULL", ["+e1"], 0.5),
        ("RGB", ["+el", "+sv", "7"], 0),
        ("RGB", ["+ep"], 2),
        ("RGB", ["+es"], 2),
        ("RGB", ["+e1", "+fs", "16"], 0),
    ],
)
def test_load_frame_reads_dcmcjpeg_output(raw_image, path, colour_space, options, tolerance):
    samples = YBR_PIXELS if colour_space == "YBR_FULL" else PIXELS
    image = copy_with(
        raw_image, PhotometricInterpretation=colour_space, PixelData=samples.tobytes()
    )
    save_dataset(image, path)
    run_process(requirements.require_tool("dcmcjpeg"), *options, path, path, check=True)
    assert_reads_as_frame(path, tolerance)


STREAMS = {
    "JPEG XL lossless": ("4.110", "RGB", lambda: imagecodecs.jpegxl_encode(PIXELS, effort=1)),
    "JPEG XL from JPEG": (
        "4.111",
        "YBR_FULL_422",
        lambda: imagecodecs.jpegxl_encode_jpeg(simplejpeg.encode_jpeg(PIXELS, 95)),
    ),
    "HTJ2K": ("4.201", "YBR_RCT", lambda: imagecodecs.htj2k_encode(PIXELS)),
    "JPEG 2000 called YBR": ("4.90", "YBR_FULL", lambda: imagecodecs.jpeg2k_encode(PIXELS)),
    "JPEG-LS in YBR": ("4.80", "YBR_FULL", lambda: imagecodecs.jpegls_encode(YBR_PIXELS)),
    "baseline called lossless": (
        "4.70",
        "YBR_FULL_422",
        lambda: simplejpeg.encode_jpeg(PIXELS, 95),
    ),
    "JPEG 2000 called baseline": ("4.50", "RGB", lambda: imagecodecs.jpeg2k_encode(PIXELS)),
}


@pytest.mark.parametrize("name", STREAMS)
def test_load_frame_reads_stream_unless_truncated(jpeg_image, path, name):
    syntax_suffix, colour_space, encode_stream = STREAMS[name]
    image = dicom.replace_stream(
        jpeg_image, bytes(encode_stream()), PhotometricInterpretation=colour_space
    )
    syntax = f"1.2.840.10008.1.2.{syntax_suffix}"
    path.write_bytes(relabel_syntax(encode_dataset(image), syntax))
    assert_reads_as_frame(path, 1.5)
    path.write_bytes(relabel_syntax(encode_dataset(dicom.truncate_stream(image)), syntax))
    with pytest.raises(UnreadableImageError):
        load_frame(path)


@pytest.mark.parametrize(
    "attributes",
    [
        {"PixelData": PIXELS.tobytes() + b"\xaa" * 4},
        {"PixelData": PIXELS.tobytes() + bytes(4096)},
        {"NumberOfFrames": 0},
    ],
    ids=["padding", "block padding", "no frames"],
)
def test_load_frame_reads_native_pixels(raw_image, path, attributes):
    assert_reads_as_frame(save_dataset(copy_with(raw_image, **attributes), path), 0.5)


def test_load_frame_reads_subsampled_pixels_called_planar(raw_image, path):
    even, odd = YBR_PIXELS[:, ::2], YBR_PIXELS[:, 1::2]
    packed = np.stack([even[..., 0], odd[..., 0], even[..., 1], even[..., 2]], axis=-1)
    attributes = {"PhotometricInterpretation": "YBR_FULL_422", "PlanarConfiguration": 1}
    save_dataset(copy_with(raw_image, PixelData=packed.tobytes(), **attributes), path)
    assert_reads_as_frame(path, 2)


@pytest.mark.parametrize("syntax_option", ["+ti", "+te", "+tb", "+t="])
def test_data_set_without_meta_header_has_its_pixels_and_study(
    raw_image, jpeg_image, path, syntax_option
):
    image = jpeg_image if syntax_option == "+t=" else raw_image
    save_dataset(image, path)
    run_process(requirements.require_tool("dcmconv"), "-F", syntax_option, path, path, check=True)
    assert_reads_as_frame(path, 2)
    assert read_capture_positions([path])[path].study == image.StudyInstanceUID


def test_load_frame_reads_big_endian_palette(raw_image, path):
    save_dataset(raw_image, path)
    for name, *options in (["dcmquant"], ["dcmconv", "+tb"]):
        run_process(requirements.require_tool(name), *options, path, path, check=True)
    assert_reads_as_frame(path, 4)


def test_load_frame_rejects_too_many_elements_before_pixels(jpeg_image, path):
    content = encode_dataset(jpeg_image)
    start = content.index(b"\xe0\x7f\x10\x00")
    sequence = b"\x00\x52\x30\x92SQ\x00\x00\xff\xff\xff\xff" + b"\xfe\xff\x00\xe0\0\0\0\0" * 2000
    path.write_bytes(content[:start] + sequence + content[start:])
    with (
        patch("monai_bundle.frames.dicom_file.MAX_ELEMENT_COUNT", 1000),
        pytest.raises(UnreadableImageError, match="over the limit of 1,000 elements"),
    ):
        load_frame(path)


def measure_peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_load_frame_does_not_parse_elements_after_pixels(jpeg_image, path):
    sequence = b"\xfa\xff\xfa\xffSQ\x00\x00\xff\xff\xff\xff" + b"\xfe\xff\x00\xe0\0\0\0\0" * 10**6
    path.write_bytes(encode_dataset(jpeg_image) + sequence)
    assert measure_peak_bytes(lambda: load_frame(path)) < 4 * PIXELS.nbytes


def test_load_frame_stops_inflating_at_limit(raw_image, path):
    image = copy_with(raw_image)
    image.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    content = encode_dataset(image)
    meta_end = 144 + int.from_bytes(content[140:144], "little")
    deflater = zlib.compressobj(wbits=-zlib.MAX_WBITS)
    block = deflater.compress(bytes(2**24)) + deflater.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(content[:meta_end] + block * 100)

    def load_inflating_frame():
        with pytest.raises(UnreadableImageError, match="inflates to over the limit"):
            load_frame(path)

    assert measure_peak_bytes(load_inflating_frame) < 200 * 2**20


def encode_grey_frames(count):
    """Return JPEG streams whose grey level is 10 times their index."""
    frames = (np.full((32, 48, 3), 10 * index % 250, np.uint8) for index in range(count))
    return list(map(simplejpeg.encode_jpeg, frames))


def build_cine(image, pixel_data, frame_count):
    image = copy_with(image, Rows=32, Columns=48, NumberOfFrames=frame_count)
    image.SOPClassUID, image.PixelData = uid.VideoEndoscopicImageStorage, pixel_data
    return image


@pytest.mark.parametrize("declared_count", [5, 1, None])
@pytest.mark.parametrize(
    "encapsulate_frames",
    [
        lambda streams: encapsulate(streams, has_bot=False),
        lambda streams: encapsulate(streams, fragments_per_frame=3, has_bot=False),
        lambda streams: encapsulate(streams, fragments_per_frame=3),
        lambda streams: encapsulate_extended(streams)[0],
    ],
)
def test_load_frames_finds_each_cine_frame(jpeg_image, path, encapsulate_frames, declared_count):
    pixel_data = encapsulate_frames(encode_grey_frames(5))
    frames = load_frames(save_dataset(build_cine(jpeg_image, pixel_data, declared_count), path), 9)
    assert [round(frame.pixels.mean() / 10) for frame in frames] == [0, 1, 2, 3, 4]


def test_preprocess_file_rejects_only_damaged_cine_frame(jpeg_image, path):
    streams = encode_grey_frames(4)
    streams[0] = bytes(64)
    frames = preprocess_file(save_dataset(build_cine(jpeg_image, encapsulate(streams), 4), path))
    assert [frame.reason is RejectionReason.DAMAGED for frame in frames] == [1, 0, 0, 0]


def test_hash_all_frames_reads_cine_in_linear_time(jpeg_image, path):
    class CountingFile(io.BytesIO):
        read_count = 0

        def read(self, size=-1):
            CountingFile.read_count += 1
            return super().read(size)

    pixel_data = encapsulate(encode_grey_frames(300), has_bot=False)
    content = encode_dataset(build_cine(jpeg_image, pixel_data, 300))
    with patch.object(type(path), "open", lambda *_: CountingFile(content)):
        hash_all_frames(path)
    assert 300 < CountingFile.read_count < 4 * 300
