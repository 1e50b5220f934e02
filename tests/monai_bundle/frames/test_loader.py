import errno
import sys
import tracemalloc
from unittest.mock import patch

import cv2
import numpy as np
import pydicom
import pytest
import simplejpeg
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pydicom import uid
from pydicom.encaps import get_frame

from monai_bundle.core.errors import ResourceError, UnreadableImageError
from monai_bundle.frames import dicom as dicom_frames
from monai_bundle.frames.loader import load_frame, load_frames
from monai_bundle.frames.preprocessing import PreprocessedFrame, preprocess_file
from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import Bundle
from testkit import dicom, requirements
from testkit.dicom import build_study, build_uncompressed, copy_with, save_dataset
from testkit.processes import run_process

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

LOSSLESS_SYNTAXES = (uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless)


def compress_image(image, syntax, **options):
    image = copy_with(image)
    image.compress(syntax, generate_instance_uid=False, **options)
    return image


def measure_difference(first, second):
    return np.abs(first.astype(int) - second).mean()


def test_load_frame_decodes_colours_of_public_files():
    directory = requirements.require_data("dicom")
    references = {
        (400, 640, 3): load_frame(directory / "cs3d_TestPattern_RGB.dcm"),
        (100, 100, 3): load_frame(directory / "pdd_SC_rgb.dcm"),
    }
    assert references[100, 100, 3][[5, 25, 45], 50].tolist() == [
        [255, 0, 0],
        [0, 255, 0],
        [0, 0, 255],
    ]
    paths = [path for path in sorted(directory.iterdir()) if "chrJapMulti" not in path.name]
    assert len(paths) == 52
    for path in paths:
        pixels = load_frame(path)
        if pixels.shape in references:
            assert measure_difference(pixels, references[pixels.shape]) < 3, path.name
        elif pixels.shape == (256, 256, 3):  # a nearly white slide, which turns pink if misread
            assert measure_difference(pixels, 244) < 3, path.name
        elif (dataset := pydicom.dcmread(path)).SamplesPerPixel == 3:
            expected = dataset.pixel_array.reshape(-1, *pixels.shape)[0]
            assert measure_difference(pixels, expected) < 3, path.name


def test_score_file_is_equal_across_lossless_encodings(tmp_path, bundle):
    image = build_uncompressed(build_study(1)[0], dicom.get_frame_pixels())
    planar = copy_with(
        image,
        PlanarConfiguration=1,
        PixelData=dicom.get_frame_pixels().transpose(2, 0, 1).tobytes(),
    )
    mislabelled = copy_with(compress_image(image, uid.JPEG2000Lossless), PlanarConfiguration=1)
    variants = [
        image,
        planar,
        mislabelled,
        *(compress_image(image, syntax) for syntax in LOSSLESS_SYNTAXES),
    ]
    paths = [save_dataset(variant, tmp_path / str(index)) for index, variant in enumerate(variants)]
    for image_format in ("PNG", "BMP", "TIFF"):
        paths.append(tmp_path / f"{image_format}.jpg")
        Image.fromarray(dicom.get_frame_pixels()).save(paths[-1], image_format)
    scorer = load_scorer(Bundle.open(bundle))
    first, *others = map(scorer.score_file, paths)
    assert first[0].outcome == "positive"
    assert others == [first] * len(others)


def test_score_file_is_stable_across_dcmtk_transcoding(tmp_path, lag_bundle):
    scorer = load_scorer(Bundle.open(lag_bundle))
    for name in ("wli-atrophic-18", "wli-normal-28"):
        source = save_dataset(
            build_uncompressed(
                build_study(1)[0], load_frame(requirements.require_data(f"lag/images/{name}.jpg"))
            ),
            tmp_path / "raw.dcm",
        )
        (expected,) = scorer.score_file(source)
        for *arguments, tolerance in (
            ("dcmcjpeg", "+e1", 0),
            ("dcmcjpeg", "+el", 0),
            ("dcmconv", "+tb", 0),
            ("dcmconv", "+td", 0),
            ("dcmcjpeg", "+eb", 0.05),
            ("dcmcjpeg", "+eb", "+cr", 0.05),
            ("dcmcjpls", "+en", 0.05),
        ):
            run_process(
                requirements.require_tool(arguments[0]),
                *arguments[1:],
                source,
                tmp_path / "other.dcm",
                check=True,
            )
            (result,) = scorer.score_file(tmp_path / "other.dcm")
            assert result.probability == pytest.approx(expected.probability, abs=tolerance), (
                arguments
            )


@pytest.mark.parametrize("subsampling", ["422", "444"])
def test_load_frame_decodes_ycbcr_jpeg_labelled_rgb(tmp_path, subsampling):
    stream = simplejpeg.encode_jpeg(dicom.get_frame_pixels(), 95, "RGB", subsampling)
    image = dicom.replace_stream(
        build_study(1)[0], stream, PhotometricInterpretation="RGB", PlanarConfiguration=1
    )
    assert (
        measure_difference(
            load_frame(save_dataset(image, tmp_path / "a")), dicom.get_frame_pixels()
        )
        < 2
    )


def create_damaged_images():
    (jpeg,) = build_study(1)
    uncompressed, stream = build_uncompressed(jpeg), get_frame(jpeg.PixelData, 0)
    return {
        "truncated JPEG": dicom.truncate_stream(jpeg),
        "truncated JPEG, with end marker": dicom.replace_stream(
            jpeg, stream[: len(stream) // 2] + b"\xff\xd9"
        ),
        "JPEG of another size": copy_with(jpeg, Rows=300),
        "raw, too short": copy_with(uncompressed, PixelData=uncompressed.PixelData[:-4000]),
        "raw, wrong width": copy_with(uncompressed, Columns=600),
        "raw, wrong width, black end": copy_with(
            uncompressed,
            Columns=638,
            Rows=511,
            PixelData=uncompressed.PixelData[:-9000] + bytes(9000),
        ),
        "too many pixels": copy_with(jpeg, Rows=60000, Columns=60000),
        "frames missing": copy_with(jpeg, NumberOfFrames=3),
        "no pixels": copy_with(uncompressed, PixelData=None),
        **{
            f"truncated {syntax.keyword}": dicom.truncate_stream(
                compress_image(uncompressed, syntax)
            )
            for syntax in LOSSLESS_SYNTAXES
        },
        **{
            f"{syntax.keyword} of another size": copy_with(
                compress_image(uncompressed, syntax), Rows=640, Columns=512
            )
            for syntax in LOSSLESS_SYNTAXES[1:]
        },
        "RLE of another size": copy_with(
            compress_image(uncompressed, uid.RLELossless), Columns=600
        ),
    }


def test_score_file_reports_damaged_image_as_unreadable(tmp_path, bundle):
    scorer = load_scorer(Bundle.open(bundle))
    reasons = {
        name: scorer.score_file(save_dataset(image, tmp_path / "a"))[0].reason
        for name, image in create_damaged_images().items()
    }
    assert {
        name: reason
        for name, reason in reasons.items()
        if "could not be read" not in (reason or "")
    } == {}


@given(st.floats(0, 0.99), st.booleans())
def test_load_frames_rejects_file_truncated_at_any_offset(tmp_path, fraction, is_jpeg):
    content = dicom.encode_dataset(
        build_study(1)[0] if is_jpeg else build_uncompressed(build_study(1)[0])
    )
    (tmp_path / "truncated").write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(UnreadableImageError):
        load_frame(tmp_path / "truncated")


def test_preprocess_file_selects_sharp_frames_in_bounded_memory(tmp_path):
    blurred = cv2.GaussianBlur(dicom.get_frame_pixels(), (0, 0), 6)
    frames = np.stack(
        [dicom.get_frame_pixels() if index % 12 in (4, 5) else blurred for index in range(96)]
    )
    path = save_dataset(build_uncompressed(build_study(1)[0], frames), tmp_path / "a")
    tracemalloc.start()
    selected = preprocess_file(path)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert [
        isinstance(frame, PreprocessedFrame) and (frame.number - 1) % 12 in (4, 5)
        for frame in selected
    ] == [True] * 8
    assert peak_bytes < frames.nbytes / 3


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_load_frames_decodes_video_unless_truncated(tmp_path, codec):
    clip = dicom.build_video([dicom.get_frame_pixels(index // 10) for index in range(30)], codec)
    frames = list(load_frames(save_dataset(clip, tmp_path / "a"), max_count=3))
    assert [frame.number for frame in frames] == [1, 15, 30]
    assert all(
        measure_difference(frame.pixels, dicom.get_frame_pixels(index)) < 4
        for index, frame in enumerate(frames)
    )
    with pytest.raises(UnreadableImageError):
        preprocess_file(save_dataset(dicom.truncate_stream(clip), tmp_path / "b"))


def test_load_frame_rejects_video_without_pyav(tmp_path, monkeypatch):
    path = save_dataset(dicom.build_video([dicom.get_frame_pixels()] * 2), tmp_path / "a")
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(UnreadableImageError, match="videos are not analysed"):
        load_frame(path)


def test_load_frame_rejects_oversized_image_before_decoding(tmp_path):
    for attributes in ({"NumberOfFrames": 10**6}, {"Rows": 60000, "Columns": 60000}):
        path = dicom.save_dataset(
            dicom.copy_with(dicom.build_study(1)[0], **attributes), tmp_path / "large.dcm"
        )
        with pytest.raises(UnreadableImageError, match="over the limit"):
            load_frame(path)


@pytest.mark.parametrize("error", [MemoryError(), OSError(errno.EIO, "Input/output error")])
def test_preprocess_file_raises_resource_error_on_memory_or_io_error(tmp_path, error):
    path = dicom.save_dataset(dicom.build_study(1)[0], tmp_path / "image")
    with (
        patch.object(dicom_frames, "decode_frame", side_effect=error),
        pytest.raises(ResourceError),
    ):
        preprocess_file(path)
