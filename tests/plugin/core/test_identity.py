"""Comparing identities whose character set is unknown."""

import pytest

from dicom_listener.undecoded_text import escape_bytes
from plugin.core.identity import IDENTITY_KEYWORDS, find_changed_details, has_same_identity


def build_attributes(name, codec=None):
    text = escape_bytes(name.encode(codec)) if codec else name
    return dict.fromkeys(IDENTITY_KEYWORDS, "") | {"PatientID": "0", "PatientName": text}


@pytest.mark.parametrize(
    ("name", "other_name", "codec"),
    [
        ("Müller^Jo", "Möller^Al", "latin_1"),
        ("张三", "李芳", "gb18030"),
        ("Иванов", "Петров", "cp1251"),
        ("山田", "田中", "iso2022_jp"),
    ],
)
def test_undecoded_name_matches_only_its_own_decodings(name, other_name, codec):
    undecoded = build_attributes(name, codec)
    read_as_latin_1 = build_attributes(name.encode(codec).decode("latin_1"))
    for same in (build_attributes(name), build_attributes(name, "utf_8"), read_as_latin_1):
        assert has_same_identity(undecoded, same)
        assert find_changed_details(undecoded, same) == []
    for other in (build_attributes(other_name), build_attributes(other_name, codec)):
        assert not has_same_identity(undecoded, other)
        assert find_changed_details(undecoded, other) == ["PatientName"]
