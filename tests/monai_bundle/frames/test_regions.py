import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monai_bundle.core.results import RejectionReason
from monai_bundle.frames.loader import Frame, load_frame
from monai_bundle.frames.preprocessing import PreprocessedFrame, RejectedFrame, preprocess_frame
from testkit import dicom, requirements


def get_bounding_boxes(pixels):
    preprocessed = preprocess_frame(Frame(1, pixels))
    assert isinstance(preprocessed, PreprocessedFrame), preprocessed
    return [
        preprocessed.field_of_view.to_frame_coordinates(x, y, 128) for x, y in preprocessed.corners
    ]


def get_region_mask(pixels):
    mask = np.zeros(pixels.shape[:2], bool)
    for x, y, size in get_bounding_boxes(pixels):
        mask[y : y + size, x : x + size] = True
    return mask


@given(st.integers(0, 5), st.floats(0.9, 2.5), st.tuples(*[st.integers(0, 300)] * 4))
def test_regions_are_distinct_and_inside_field_of_view(seed, zoom, margins):
    pixels = cv2.resize(
        dicom.get_frame_pixels(seed), None, fx=zoom, fy=zoom, interpolation=cv2.INTER_LANCZOS4
    )
    pixels = np.pad(pixels, (margins[:2], margins[2:], (0, 0)))
    bounding_boxes = get_bounding_boxes(pixels)
    assert len(set(bounding_boxes)) == 20
    assert bounding_boxes == get_bounding_boxes(pixels.copy())
    for x, y, size in bounding_boxes:
        assert size == pytest.approx(136 * zoom, rel=0.05)
        assert pixels[y : y + size, x : x + size].max(2).min() > 0


@given(st.integers(1, 700), st.integers(1, 700), st.integers(0, 2**16), st.integers(1, 200))
def test_preprocess_frame_handles_arbitrary_image(height, width, seed, grid_size):
    noise = np.random.default_rng(seed).integers(0, 256, (grid_size, grid_size, 3), np.uint8)
    result = preprocess_frame(Frame(1, cv2.resize(noise, (width, height))))
    assert isinstance(result, RejectedFrame) or result.regions.shape == (20, 128, 128, 3)


@pytest.mark.parametrize(
    "draw_artifact",
    [
        lambda pixels: cv2.rectangle(pixels, (60, 340), (240, 511), (20, 165, 135), -1),
        lambda pixels: cv2.line(pixels, (560, 500), (420, 330), (120, 122, 128), 45),
        lambda pixels: cv2.circle(pixels, (430, 380), 35, (255, 255, 255), -1),
        lambda pixels: cv2.circle(pixels, (430, 380), 45, (25, 10, 8), -1),
        lambda pixels: [
            cv2.putText(pixels, "ID 1234567", (90, y), 0, 0.7, (255, 255, 255), 2)
            for y in (330, 360)
        ],
    ],
    ids=["inset", "instrument", "glare", "lumen", "text"],
)
def test_regions_avoid_artifact(draw_artifact):
    pixels = dicom.get_frame_pixels().copy()
    draw_artifact(pixels)
    artifact_mask = (pixels != dicom.get_frame_pixels()).any(2)
    assert get_region_mask(dicom.get_frame_pixels())[artifact_mask].mean() > 0.3, (
        "no region would overlap the artifact"
    )
    assert get_region_mask(pixels)[artifact_mask].mean() < 0.05


def draw_document():
    pixels = np.full((1100, 850, 3), (250, 248, 240), np.uint8)
    for y in range(100, 1000, 40):
        cv2.putText(pixels, "Consent to endoscopy, page 1", (80, y), 0, 0.9, (20, 20, 60), 2)
    return pixels


@pytest.mark.parametrize(
    ("transform", "reason"),
    [
        (lambda pixels: pixels // 4, RejectionReason.DARK),
        (np.zeros_like, RejectionReason.DARK),
        (lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 5), RejectionReason.BLURRED),
        (lambda pixels: pixels[..., [1, 1, 1]], RejectionReason.GREYSCALE),
        (lambda pixels: cv2.resize(pixels, (160, 128)), RejectionReason.TOO_SMALL),
        (lambda pixels: draw_document(), RejectionReason.NOT_ENDOSCOPY),
    ],
)
def test_preprocess_frame_rejects_low_quality_frame(transform, reason):
    frame = Frame(1, np.ascontiguousarray(transform(dicom.get_frame_pixels())))
    assert preprocess_frame(frame) == RejectedFrame(1, frame.digest, reason)


def test_regions_of_real_frames_avoid_border_and_status_bar():
    paths = sorted(requirements.require_data("lag/images").glob("*.jpg"))
    frames = [load_frame(path) for path in paths]
    outside = np.median([frame[::2, ::2].max(2) for frame in frames], axis=0) < 12
    assert outside.mean() > 0.1
    for frame in frames:
        mask = get_region_mask(frame)
        assert mask[::2, ::2][outside].sum() == 0
        assert not mask[962:].any()


@pytest.mark.parametrize("colour", [(100, 100, 100), (255, 255, 255), (0, 0, 70), (20, 90, 160)])
@pytest.mark.parametrize("margin", [0, 60])
def test_regions_on_coloured_screen_equal_those_on_black(colour, margin):
    field = dicom.get_frame_pixels().copy()
    field[:60, :140] = 0  # its text
    on_black = np.pad(field, ((20, 20), (160, 0), (0, 0)))
    on_colour = np.where(on_black.any(2, keepdims=True), on_black, np.uint8(colour))
    expected, actual = (
        get_bounding_boxes(np.pad(each, ((0, 0), (margin, margin), (0, 0))))
        for each in (on_black, on_colour)
    )
    assert np.abs(np.median(np.subtract(actual, expected), axis=0)).max() <= 3


@pytest.mark.parametrize(
    ("left", "top"), [(0, 260), (70, 260), (260, 30), (545, 255), (10, 130)], ids=str
)
def test_regions_avoid_picture_in_picture(left, top):
    directory = requirements.require_data("zju-gastric")
    screen = np.pad(load_frame(directory / "exam003/1.jpg"), ((20, 20), (230, 0), (0, 0)))
    picture = cv2.resize(load_frame(directory / "exam019/1.jpg")[40:440, 40:520], (250, 220))
    area = np.s_[top : top + 220, left : left + 250]
    screen[area] = picture
    assert not get_region_mask(screen)[area].any()


def test_regions_avoid_real_pictures_in_picture():
    """Fujifilm's covers a quarter of the width, in a corner. Its own corner is black."""
    picture_count = 0
    for path in sorted(requirements.require_data("endoatlas").glob("*/*.jpg"))[::2]:
        pixels = load_frame(path)
        corner = pixels[:, :, 0].astype(int)
        if (
            pixels.shape[1] == 720
            and corner[126:132, 166:172].max() < 20 < corner[142:150, 150:190].min()
        ):
            picture_count += 1
            assert not get_region_mask(pixels)[:134, :174].any(), path.name
    assert picture_count > 25
