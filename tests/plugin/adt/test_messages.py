"""Parsing ADT messages, and refusing malformed ones."""

import re

import hl7
import pytest

from plugin.adt.changes import read_changes
from plugin.adt.message import MessageError, build_acknowledgement, parse_header, parse_segments
from plugin.core.interface_settings import AdtConfig
from testkit.adt import ADT_SETTINGS, build_adt
from testkit.requirements import ROOT


def parse_changes(message, codec="utf-8", **settings):
    config, content = AdtConfig(**ADT_SETTINGS | settings), message.encode(codec)
    header = parse_header(content, config.character_set)
    return read_changes(header, parse_segments(content, header), config)


@pytest.mark.parametrize(
    ("character_set", "codec", "name"),
    [
        ("", "utf-8", "Müller^Zoë"),
        ("UNICODE UTF-8", "utf-8-sig", "Müller^Zoë"),
        ("8859/1", "latin-1", "Müller^Zoë"),
        ("8859/5", "iso8859-5", "Иванова^Анна"),
        ("GB 18030-2000", "gb18030", "億^乗"),  # their second bytes are | and \
        ("BIG-5", "big5", "許^四"),
        ("~ISO IR87", "iso2022_jp", "山本^万里"),
    ],
)
def test_name_is_decoded_as_msh_18_states(character_set, codec, name):
    message = build_adt(name=name, character_set=character_set, sender=name[0] + name[-1])
    assert parse_changes(message, codec)[0].details == {"PatientName": name}


def test_character_set_setting_applies_if_msh_18_is_empty():
    (change,) = parse_changes(build_adt(name="Müller"), "latin-1", character_set="8859/1")
    assert change.details == {"PatientName": "Müller"}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"name": "Roe^Jane^Q^Jr^Dr"}, {"PatientName": "Roe^Jane^Q^Dr^Jr"}),
        ({"name": "Old^Jane^^^^^M~Roe&&Roe^Jane^^^^^L"}, {"PatientName": "Roe^Jane"}),
        ({"name": "山田^花子^^^^^L^I~Yamada^^^^^^L^A"}, {"PatientName": "Yamada=山田^花子"}),
        ({"name": r"R\T\e\S\x^Zo\XC3AB\ "}, {"PatientName": "R&e x^Zoë"}),
        ({"name": "", "born": "195001021230"}, {"PatientBirthDate": "19500102"}),
        ({"name": "", "born": "1950", "sex": "U"}, {}),
        ({"name": "", "born": '""', "sex": "A"}, {"PatientBirthDate": "", "PatientSex": "O"}),
    ],
)
def test_fields_become_dicom_attributes(fields, expected):
    assert parse_changes(build_adt(**fields))[0].details == expected


@pytest.mark.parametrize(
    ("ids", "expected"),
    [
        ("X^^^OTHER^MR~Y^^^HOSP^SS~A^^^HOSP&1.2.3&ISO^MR", ["A"]),
        ("A^^^OTHER^MR", []),
        ("A", []),
    ],
)
def test_patient_id_is_selected_by_authority_and_type(ids, expected):
    assert [change.patient_id for change in parse_changes(build_adt(ids=ids))] == expected


def test_other_delimiters_and_line_endings_are_accepted():
    message = build_adt().replace("|", "!").replace("^", "$").replace("\r", "\r\n")
    assert parse_changes(message)[0].details == {"PatientName": "Roe^Jane"}


def test_merge_may_have_several_patients():
    message = build_adt("A40", prior="B^^^HOSP") + "PID|2||C^^^HOSP\rMRG|D^^^HOSP\r"
    pairs = [(each.patient_id, each.details["PatientID"]) for each in parse_changes(message)]
    assert pairs == [("B", "A"), ("D", "C")]


def test_admission_is_ignored():
    assert parse_changes(build_adt("A01")) == []


@pytest.mark.parametrize(
    ("message", "cause"),
    [
        ("", "does not start with MSH"),
        ("MSH|^^^^|", "five distinct delimiters"),
        (build_adt().replace("ADT^A08", "ORU^R01"), "MSH-9"),
        (build_adt("A34"), "A34 is not supported"),
        (re.sub(r"\|M\d+\|", "||", build_adt()), "MSH-10"),
        (build_adt().replace("|P|", "|T|"), "MSH-11"),
        (build_adt().replace("2.5.1", "3"), "MSH-12"),
        (build_adt(character_set="EBCDIC"), "MSH-18"),
        (build_adt(name="Müller", character_set="ASCII"), "not valid ascii"),
        (build_adt(time="20201301"), "EVN-2 is not a time"),
        (build_adt(time="29990101"), "in the future"),
        (build_adt().split("PID")[0], "0 PID segments"),
        (build_adt() + build_adt(), "second message"),
        (build_adt(ids=""), "PID-3 has no patient ID"),
        (build_adt(ids="A^^^HOSP~B^^^HOSP"), "2 IDs"),
        (build_adt(born="19501345"), "PID-7"),
        (build_adt(name="Roe\\F"), "escape sequence"),
        (build_adt(name="Roe\\X00\\"), "PID-5"),
        (build_adt("A40"), "MRG"),
        (build_adt("A47", "UNKNOWN^^^HOSP", prior="A^^^HOSP"), "no real ID"),
        (build_adt("A40", "B^^^OTHER", prior="A^^^HOSP"), "no real ID"),
    ],
    ids=lambda value: "message" if "|" in value else value,
)
def test_malformed_message_is_refused_with_its_cause(message, cause):
    with pytest.raises(MessageError, match=cause) as refusal:
        parse_changes(message)
    acknowledgement = hl7.parse(build_acknowledgement(None, refusal.value).decode())
    assert acknowledgement["MSA.1"] in ("AE", "AR")
    assert cause in acknowledgement["ERR.8"]
    assert "Roe" not in str(acknowledgement)


def test_documented_sample_is_a_correction():
    sample = re.search(r"```\n(MSH.*?)```", (ROOT / "docs/adt.md").read_text(), re.S)[1]
    (change,) = parse_changes(sample)
    assert (change.patient_id, change.details["PatientName"]) == ("12345", "Roe^Jane")
