import numpy as np

from monai_bundle.frames.discovery import find_images
from monai_bundle.frames.fingerprint import compute_fingerprint
from monai_bundle.frames.loader import Frame
from monai_bundle.frames.preprocessing import preprocess_file, preprocess_frame
from testkit import dicom, requirements


def fingerprint_pixels(pixels):
    frame = Frame(1, np.ascontiguousarray(pixels.clip(0, 255), np.uint8))
    return compute_fingerprint([preprocess_frame(frame)])


def test_fingerprint_digest_depends_on_pixels_and_not_encoding(tmp_path):
    (jpeg,) = dicom.build_study(1)
    uncompressed = dicom.build_uncompressed(jpeg)
    edited = uncompressed.pixel_array.copy()
    edited[200, 200, 0] ^= 1
    digests = [
        compute_fingerprint(preprocess_file(dicom.save_dataset(image, tmp_path / "image"))).digest
        for image in (jpeg, uncompressed, dicom.build_uncompressed(jpeg, edited))
    ]
    assert digests[0] == digests[1] != digests[2]


def test_fingerprint_of_endoscopy_frame_is_identifying():
    paths = find_images(requirements.require_data("whole-exams"))[::4]
    assert {compute_fingerprint(preprocess_file(path)).identifying for path in paths} == {True}
    assert fingerprint_pixels(dicom.get_frame_pixels()).identifying


def test_fingerprint_of_test_pattern_is_not_identifying():
    y, x = np.mgrid[:512, :640]
    bars = 191 * np.stack([(x // 92 + 1) >> bit & 1 for bit in range(3)], axis=-1)
    images = [
        np.zeros((512, 640, 3)),
        np.full((512, 640, 3), (200, 110, 90)),
        bars,
        bars + np.random.default_rng(0).normal(0, 4, bars.shape),
        np.where(((x // 32 + y // 32) % 2)[..., None], (220, 60, 60), (240, 200, 200)),
    ]
    assert [fingerprint_pixels(image).identifying for image in images] == [False] * len(images)
