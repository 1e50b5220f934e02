import pytest
from PIL import Image

from monai_bundle.core.errors import DataError
from monai_bundle.frames.discovery import find_images
from testkit import dicom


def list_names(directory):
    return [str(path.relative_to(directory)) for path in find_images(directory)]


def test_find_images_detects_format_from_content(tmp_path):
    content = dicom.encode_dataset(dicom.build_study(1)[0])
    (tmp_path / "IM0001").write_bytes(content)
    (tmp_path / "IM0002").write_bytes(content[132:])
    Image.fromarray(dicom.get_frame_pixels()).save(tmp_path / "image.dat", "JPEG")
    for name in ("notes.txt", "Thumbs.db", "._image.jpg", "broken.jpg"):
        (tmp_path / name).write_text("not an image")
    assert list_names(tmp_path) == ["IM0001", "IM0002", "broken.jpg", "image.dat"]


def test_find_images_follows_links_and_skips_system_directories(tmp_path):
    for name in ("data/@eaDir/1.jpg", "data/#recycle", "data/__MACOSX", "data/p1", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
        (tmp_path / name / "1.jpg").touch()
    (tmp_path / "data/p2").symlink_to("../elsewhere")
    (tmp_path / "data/p1/cycle").symlink_to("..")
    assert list_names(tmp_path / "data") == ["p1/1.jpg", "p2/1.jpg"]


def test_find_images_names_broken_link(tmp_path):
    (tmp_path / "p1").symlink_to("unmounted/p1")
    with pytest.raises(DataError, match="p1 is a link to unmounted/p1, which does not exist"):
        find_images(tmp_path)
