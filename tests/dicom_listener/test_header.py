import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydicom import Dataset, dcmread, uid

from dicom_listener import bounded_reader
from dicom_listener.errors import InvalidObjectError
from dicom_listener.header import get_text, read_header
from dicom_listener.undecoded_text import restore_bytes
from testkit.dicom import build_study, build_uncompressed, copy_with, replace_stream, save_dataset

UNDEFINED_LENGTH = 0xFFFFFFFF
EMPTY_ITEM = struct.pack("<HHL", 0xFFFE, 0xE000, 0)
SEQUENCE_START = struct.pack("<HH2sHL", 0x7FE1, 0x1001, b"SQ", 0, UNDEFINED_LENGTH)
ITEM_START = struct.pack("<HHL", 0xFFFE, 0xE000, UNDEFINED_LENGTH)
SEQUENCE_END = struct.pack("<HHL", 0xFFFE, 0xE0DD, 0)
EMPTY_ELEMENT = struct.pack("<HH2sH", 0x7FE1, 0x1000, b"LO", 0)
LARGE_ELEMENT = struct.pack("<HH2sH", 0x7FE1, 0x1000, b"LT", 60_000) + bytes(60_000)


@pytest.fixture
def low_limits(monkeypatch):
    monkeypatch.setattr(bounded_reader, "MAX_ELEMENT_COUNT", 1000)
    monkeypatch.setattr(bounded_reader, "MAX_FRAGMENT_COUNT", 1000)


def build_deflated(image):
    deflated = build_uncompressed(image)
    deflated.file_meta.TransferSyntaxUID = uid.DeflatedExplicitVRLittleEndian
    return deflated


@pytest.mark.filterwarnings("ignore:The value for the data element")
def test_read_header_rejects_oversized_header(tmp_path):
    (image,), path = build_study(1), tmp_path / "image.dcm"
    oversized = copy_with(image)
    for index in range(200):
        oversized.add_new((0x0011, 0x1000 + index), "OB", bytes(60_000))
    (item := Dataset()).CodeMeaning = "x" * 64
    for dataset, expected_message in (
        (oversized, "header is over the limit"),
        (build_deflated(oversized), "header is over the limit"),
        (copy_with(image, AnatomicRegionSequence=[item] * 1000), "Sequence is over the limit"),
        (copy_with(image, PatientID="x" * 70_000), "PatientID is over the limit"),
    ):
        with pytest.raises(InvalidObjectError, match=expected_message):
            read_header(save_dataset(dataset, path))


@pytest.mark.parametrize("is_encapsulated", [True, False])
@pytest.mark.parametrize(
    ("trailer", "expected_message"),
    [
        pytest.param(EMPTY_ELEMENT * 1001, "1,000 elements", id="elements"),
        pytest.param(SEQUENCE_START + EMPTY_ITEM * 1001, "1,000 elements", id="items"),
        pytest.param((SEQUENCE_START + ITEM_START) * 450, "not readable", id="nesting"),
        pytest.param(LARGE_ELEMENT * 150, "8,388,608 bytes", id="bytes"),
    ],
)
def test_read_header_limits_elements_after_pixel_data(
    tmp_path, low_limits, is_encapsulated, trailer, expected_message
):
    (image,) = build_study(1)
    path = save_dataset(image if is_encapsulated else build_uncompressed(image), tmp_path / "a.dcm")
    path.write_bytes(path.read_bytes() + trailer)
    with pytest.raises(InvalidObjectError, match=expected_message):
        read_header(path)


def test_read_header_limits_fragment_count(tmp_path, low_limits):
    image = replace_stream(build_study(1)[0], *[b"ab"] * 1001)
    with pytest.raises(InvalidObjectError, match="1,000 fragments"):
        read_header(save_dataset(image, tmp_path / "image.dcm"))


def test_read_header_accepts_truncated_large_pixel_data_and_short_trailer(tmp_path):
    image = replace_stream(build_study(1)[0], bytes(9 * 2**20))
    path = save_dataset(image, tmp_path / "image.dcm")
    content = path.read_bytes()
    trailer = SEQUENCE_START + EMPTY_ITEM + SEQUENCE_END + bytes(13)
    for variant in (content[:-100], content + trailer, content + b"stray bytes"):
        path.write_bytes(variant)
        assert read_header(path).instance_uid == image.SOPInstanceUID


def test_read_header_inflates_complete_object_within_limit(tmp_path):
    path = save_dataset(build_deflated(build_study(1)[0]), tmp_path / "image.dcm")
    assert read_header(path).rows == 512
    with pytest.raises(InvalidObjectError, match="over the limit of 500,000 bytes"):
        read_header(path, max_inflated_bytes=500_000)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(InvalidObjectError, match="truncated"):
        read_header(path)


@pytest.mark.parametrize(
    ("name", "codec", "character_set"),
    [
        ("Müller^Jo", "latin_1", "ISO_IR 100"),
        ("张^乗", "gb18030", "GB18030"),  # the last byte is a backslash
        ("Yamada=山田", "iso2022_jp", "\\ISO 2022 IR 87"),
    ],
)
def test_read_header_decodes_undeclared_text_only_with_default_character_set(
    tmp_path, name, codec, character_set
):
    encoded = name.encode(codec)
    item = copy_with(Dataset(), CodeMeaning=encoded)
    image = copy_with(
        build_study(1)[0],
        SpecificCharacterSet=None,
        PatientName=encoded,
        ProcedureCodeSequence=[item],
    )
    image["ProcedureCodeSequence"].is_undefined_length = True
    path = save_dataset(image, tmp_path / "image.dcm")
    assert restore_bytes(read_header(path).patient_study_attributes["PatientName"]) == encoded
    header = read_header(path, character_set)
    assert header.patient_study_attributes["PatientName"] == name
    assert header.procedure_codes[0].meaning == name


def test_read_header_prefers_declared_character_set(tmp_path):
    image = copy_with(build_study(1)[0], SpecificCharacterSet="ISO_IR 100", PatientName="Müller")
    header = read_header(save_dataset(image, tmp_path / "image.dcm"), "GB18030")
    assert header.patient_study_attributes["PatientName"] == "Müller"


@given(st.text("aZ0 .^-_=\\é", max_size=12), st.sampled_from(["PatientName", "PatientID"]))
def test_get_text_is_equal_for_raw_and_converted_elements(tmp_path, value, keyword):
    image = copy_with(build_study(1)[0], SpecificCharacterSet="ISO_IR 192", **{keyword: value})
    unconverted, converted = (
        dcmread(save_dataset(image, tmp_path / "image.dcm")) for _ in range(2)
    )
    converted.get(keyword)
    assert get_text(unconverted, keyword) == get_text(converted, keyword)
