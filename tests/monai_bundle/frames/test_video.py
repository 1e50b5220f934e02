import io
from unittest.mock import patch

import av
import cv2
import numpy as np
import pytest
from pydicom.encaps import encapsulate

from monai_bundle.core.anatomy import FrameClassification, ImagingMode, Site
from monai_bundle.frames import video
from monai_bundle.frames.interlacing import remove_combing
from monai_bundle.frames.loader import DamagedFrame, load_candidates, load_frame, load_frames
from monai_bundle.frames.preprocessing import PreprocessedFrame
from monai_bundle.inference.frame_classifier import load_shipped_classifier
from testkit import dicom

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

SHAPE = (64, 96, 3)
TEXTURE = cv2.GaussianBlur(np.random.default_rng(0).integers(0, 256, SHAPE, np.uint8), (0, 0), 1)
ENCODINGS = {
    "H.264 in MP4": ("libx264", "mp4", {"g": "10", "bf": "3"}),
    "H.264 in open groups": (
        "libx264",
        "mpegts",
        {"x264-params": "keyint=10:open-gop=1:b-adapt=0"},
    ),
    "H.264 with intra refresh": ("libx264", "mp4", {"x264-params": "keyint=10:intra-refresh=1"}),
    "interlaced H.264": ("libx264", "mpegts", {"g": "10", "flags": "+ildct+ilme"}),
    "bare H.264": ("libx264", "h264", {"g": "10", "bf": "3"}),
    "HEVC Main 10": ("libx265", "mp4", {"x265-params": "keyint=10:log-level=none"}),
    "MPEG-2 program stream": ("mpeg2video", "vob", {"g": "10", "bf": "2"}),
    "bare MPEG-2": ("mpeg2video", "mpeg2video", {"g": "10", "bf": "2"}),
}


def draw_frames(count):
    return [np.roll(TEXTURE, index, axis=1) for index in range(count)]


def save_video(path, stream, frame_count, shape=SHAPE):
    return dicom.save_dataset(dicom.wrap_video(stream, frame_count, shape), path / "video")


def decode_sequentially(stream):
    with av.open(io.BytesIO(stream)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]


@pytest.mark.parametrize("name", ENCODINGS)
def test_each_frame_equals_that_of_sequential_decoding(tmp_path, name):
    codec, container, options = ENCODINGS[name]
    pixel_format = "yuv420p10le" if codec == "libx265" else "yuv420p"
    stream = dicom.encode_video(
        draw_frames(45), codec, container, options=options, pix_fmt=pixel_format
    )
    path, expected = save_video(tmp_path, stream, 45), decode_sequentially(stream)
    np.testing.assert_array_equal([frame.pixels for frame in load_frames(path, 99)], expected)
    for number in (1, 10, 19, 20, 21, 33, 45):
        np.testing.assert_array_equal(load_frame(path, number), expected[number - 1])


@pytest.mark.parametrize("declared_count", [None, 1, 10, 24])
def test_load_frames_reads_fragmented_mp4_behind_offset_table(tmp_path, declared_count):
    stream = dicom.encode_video(draw_frames(24))
    image = dicom.wrap_video(stream, declared_count, SHAPE)
    image.PixelData = encapsulate([stream], fragments_per_frame=7, has_bot=True)
    frames = load_frames(dicom.save_dataset(image, tmp_path / "video"), 3)
    assert [(frame.number, frame.pixels.shape) for frame in frames] == [
        (number, SHAPE) for number in (1, 13, 24)
    ]


def test_load_frames_numbers_joined_recordings_in_order(tmp_path):
    stream = dicom.encode_video(draw_frames(20), container="mpegts", options={"g": "10"})
    path = save_video(tmp_path, stream + stream, 40)
    np.testing.assert_array_equal(load_frame(path, 27), decode_sequentially(stream)[6])


@pytest.mark.parametrize("codec", ["libx264", "mpeg2video"])
def test_load_frames_skips_only_damaged_group(tmp_path, codec):
    options = {"g": "10", "bf": "0", "sc_threshold": "0" if codec == "libx264" else "1000000000"}
    stream = dicom.encode_video(draw_frames(40), codec, "mpegts", options=options)
    with av.open(io.BytesIO(stream)) as container:
        keyframe_offset = [each.pos for each in container.demux(video=0) if each.is_keyframe][1]
    damaged = stream[: keyframe_offset + 2 * 188] + stream[keyframe_offset + 5 * 188 :]
    frames = list(load_frames(save_video(tmp_path, damaged, 40), 99))
    damaged_numbers = [frame.number for frame in frames if isinstance(frame, DamagedFrame)]
    assert (len(frames), damaged_numbers) == (40, list(range(11, 21)))


@pytest.mark.parametrize(("height", "matrix"), [(720, "ITU709"), (576, "ITU601")])
def test_load_frame_takes_untagged_colour_space_from_height(tmp_path, height, matrix):
    pixels = np.full((height, 64, 3), (200, 90, 70), np.uint8)
    converted = av.VideoFrame.from_ndarray(pixels, "rgb24").reformat(
        format="yuv420p", dst_colorspace=matrix, dst_color_range="MPEG"
    )
    untagged = av.VideoFrame.from_ndarray(converted.to_ndarray(), "yuv420p")
    path = save_video(tmp_path, dicom.encode_video([untagged]), 1, pixels.shape)
    assert np.abs(load_frame(path).astype(int) - pixels).max() <= 3


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """It lasts 5 minutes, with a keyframe every second."""
    frames = [
        av.VideoFrame.from_ndarray(np.zeros((24, 16), np.uint8), "yuv420p") for _ in range(7500)
    ]
    stream = dicom.encode_video(frames, options={"g": "25", "preset": "ultrafast"})
    return save_video(tmp_path_factory.mktemp("long"), stream, len(frames), (16, 16))


def count_decoded_frames(function):
    frames, decode_packets = [], video._decode_packets

    def record_frames(*arguments):
        for frame in decode_packets(*arguments):
            frames.append(frame.pts)
            yield frame

    with patch.object(video, "_decode_packets", record_frames):
        function()
    return len(frames)


def test_load_frame_decodes_from_nearest_keyframe(long_video):
    assert count_decoded_frames(lambda: load_frame(long_video, 7490)) <= 25


def test_load_candidates_samples_by_length_at_bounded_cost(long_video):
    segments = set()
    decoded_count = count_decoded_frames(
        lambda: segments.update(frame.segment for frame in load_candidates(long_video))
    )
    assert (segments, decoded_count < 3300) == (set(range(150)), True)


def test_load_candidates_covers_video_with_one_keyframe(tmp_path):
    stream = dicom.encode_video(draw_frames(60), rate=2, options={"g": "999", "sc_threshold": "0"})
    with patch.object(video, "_MAX_SAMPLING_PACKETS", 10):
        assert (
            max(frame.number for frame in load_candidates(save_video(tmp_path, stream, 60))) == 60
        )


def test_sample_frames_keeps_all_frames_of_briefly_shown_site():
    sites = [Site.CORPUS] * 100 + [Site.ANTRUM] * 5 + [Site.CORPUS] * 50
    frames = [PreprocessedFrame(index, "", *[None] * 5) for index in range(len(sites))]

    def classify_frame(frame):
        site = sites[frame.number]
        return FrameClassification(
            site=site, upper_site=site, colon_probability=0, mode=ImagingMode.WHITE
        )

    with patch.object(classifier := load_shipped_classifier(), "classify_frame", classify_frame):
        sampled = [classification.site for _, classification in classifier.sample_frames(frames)]
    assert (sampled.count(Site.ANTRUM), sampled.count(Site.CORPUS)) == (5, 24)


def test_remove_combing_restores_first_field_and_keeps_progressive_frame():
    first = dicom.get_frame_pixels()
    woven = first.copy()
    woven[1::2] = np.roll(first, 6, axis=1)[1::2]
    errors = [
        np.abs(each.astype(int) - first).mean()
        for each in (woven, remove_combing(woven, is_flagged=False))
    ]
    assert errors[1] < errors[0] / 2
    assert remove_combing(first, is_flagged=False) is first
