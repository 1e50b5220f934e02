"""Joining a sheet of diagnoses to exam directories and DICOM files."""

from dataclasses import replace
from datetime import datetime

import openpyxl
import pytest

from monai_bundle.core.csv_files import save_csv
from monai_bundle.core.errors import DataError
from monai_bundle.training.data import workbook_rows
from monai_bundle.training.data.discovery import read_labelled_data
from monai_bundle.training.data.label_sheet import LabelSheetConfig
from monai_bundle.training.data.label_values import ValueClass, ValueClassifier
from testkit.dicom import build_study, encode_dataset


def create_exams(directory, *names):
    for name in names:
        (directory / "exams" / name).mkdir(parents=True, exist_ok=True)
        (directory / "exams" / name / "1.jpg").touch()


def create_dicom_file(directory, name, patient, accession_number, **attributes):
    (image,) = build_study(1, patient=patient, AccessionNumber=accession_number, **attributes)
    (directory / "exams").mkdir(exist_ok=True)
    (directory / "exams" / name).write_bytes(encode_dataset(image))


def build_workbook(rows):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    return workbook


def read_sheet(directory, content, **options):
    """Return the labelled data of `content`, which is CSV text or a workbook."""
    if isinstance(content, str):
        (path := directory / "sheet.csv").write_text(content)
    else:
        content.save(path := directory / "sheet.xlsx")
    config = LabelSheetConfig(path, "id", "olga", ("II", "III", "IV"))
    return read_labelled_data(directory / "exams", replace(config, **options))


def get_labels(data):
    return {image.exam: image.label for image in data.images}


@pytest.mark.parametrize(
    ("positive", "positive_values", "negative_values", "unknown_values"),
    [
        (
            "II,III,IV",
            ["OLGA II", "Stage 2", "2.0", " iv", "Ⅲ"],
            ["0", "I"],
            ["pending", "-1", "5"],
        ),
        ("C2,C3,O1", ["c-2", "C-III", "O 1"], ["C-0", "C1"], ["O-2", "0-1", "O-0", "1"]),
        ("1", ["1", "1,0"], ["0", "0.0"], ["2", "9", "no", "none"]),
        ("0", ["0"], ["1"], ["0.5"]),
        ("yes", ["Y", "TRUE"], ["No", "false"], ["maybe", "not done"]),
        ("atrophy", ["Atrophy"], [], ["gastritis", "0"]),
    ],
)
def test_classify_value_reads_scales(positive, positive_values, negative_values, unknown_values):
    expected = {
        **dict.fromkeys(positive_values, ValueClass.POSITIVE),
        **dict.fromkeys(negative_values, ValueClass.NEGATIVE),
        **dict.fromkeys(unknown_values),
        **dict.fromkeys(["", "N/A"], ValueClass.BLANK),
    }
    classifier = ValueClassifier(positive.split(","), ())
    assert {text: classifier.classify_value(text) for text in expected} == expected


def test_from_options_splits_values_and_names_missing_options():
    assert LabelSheetConfig.from_options(None) is None
    config = LabelSheetConfig.from_options("a.csv", "id", "olga", "II, III,", [0, 1])
    assert (config.positive, config.negative) == (("II", "III"), ("0", "1"))
    with pytest.raises(DataError, match="needs --label-column and --positive"):
        LabelSheetConfig.from_options("a.csv", "id")


def test_sheet_reports_both_sides(tmp_path):
    create_exams(tmp_path, "2024/A1", "2024/a2/antrum", "2025/A3", "2025/A4", "A5")
    text = "Biopsies\n\n ID ;OLGA;Sex\na1;II;F\nA2 ;0;M\n;;\nA3;;\nA5;I;\nA9;0;\nA1;2;F\n;II;\n"
    data = read_sheet(tmp_path, text)
    assert get_labels(data) == {"a1": "atrophic", "a2": "normal", "a5": "normal"}
    assert data.images[0].attributes == (("Sex", "F"),)
    assert data.exclusions == {
        "rows that repeat an ID": 1,
        "rows with a blank label": 1,
        "rows that match no images": 1,
        "exams that match no row": 1,
        "rows without an ID": 1,
    }
    assert "  positive: 2 in all: '2' (1), 'II' (1)" in data.report
    assert "Left out, rows that match no images (1): A9 (line 9)" in data.report
    assert "Left out, exams that match no row (1): 2025/A4" in data.report


def test_pending_is_an_error_or_left_out(tmp_path):
    create_exams(tmp_path, "A1", "A2")
    text = "id,olga\nA1,0\nA2,pending\n"
    with pytest.raises(DataError, match=r"line 3: the olga is 'pending' \(cell B3\)"):
        read_sheet(tmp_path, text)
    assert get_labels(read_sheet(tmp_path, text, negative=("0", "I"))) == {"a1": "normal"}


def test_workbook_reads_numbers_merged_cells_and_dates(tmp_path):
    create_exams(tmp_path, "007", "0042", "42", "9")
    rows = [["Biopsies"], [], ["ID", "OLGA", "Patient", "Date"], [7, 2, "P1", datetime(2024, 2, 1)]]
    workbook = build_workbook([*rows, [42, 0], [9, "I", "P2"]])
    workbook.active.merge_cells("A1:D1")
    workbook.active.merge_cells("C4:C5")
    workbook.active["A5"].number_format = "0000"
    workbook.create_sheet("Notes", 0).append(["ID"])
    data = read_sheet(tmp_path, workbook, patient_column="patient")
    assert [(each.path.parent.name, each.label, each.patient) for each in data.images] == [
        ("0042", "normal", "p1"),
        ("007", "atrophic", "p1"),
        ("9", "normal", "p2"),
    ]
    assert data.images[1].attributes == (("Date", "2024-02-01"),)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (["A2", "=1+1"], r"\(cell B3\), a formula without a stored result"),
        (["A2", "#REF!"], r"\(cell B3\), so a spreadsheet has destroyed it"),
        ([12345678901234567, 0], r"\(cell A3\), so a spreadsheet has destroyed it"),
        (["A2", datetime(2024, 2, 1)], r"'2024-02-01' \(cell B3\)"),
        (["a1", "III"], r"\(cell B3\), but '0' for the same ID 'A1' in row 2 \(cell B2\)"),
    ],
)
def test_workbook_error_names_cell(tmp_path, row, message):
    create_exams(tmp_path, "A1", "A2")
    with pytest.raises(DataError, match=message):
        read_sheet(tmp_path, build_workbook([["id", "olga"], ["A1", 0], row]))


def test_workbook_needs_one_worksheet_within_limit(tmp_path, monkeypatch):
    create_exams(tmp_path, "A1")
    workbook = build_workbook([["id", "olga"], ["A1", 0]])
    workbook.copy_worksheet(workbook.active)["B2"] = 3
    with pytest.raises(DataError, match="several worksheets"):
        read_sheet(tmp_path, workbook)
    assert get_labels(read_sheet(tmp_path, workbook, worksheet="sheet copy")) == {"a1": "atrophic"}
    monkeypatch.setattr(workbook_rows, "MAX_UNPACKED_BYTES", 100)
    with pytest.raises(DataError, match="the limit is"):
        read_sheet(tmp_path, workbook)


def test_ambiguous_matches_are_left_out(tmp_path):
    create_exams(tmp_path, "A1", "012", "12", "north/B1", "south/B1", "C1/D1")
    create_dicom_file(tmp_path, "1.dcm", "P1", "E1")
    create_dicom_file(tmp_path, "2.dcm", "P2", "E1")
    create_dicom_file(tmp_path, "3.dcm", "F1", "X1")
    create_dicom_file(tmp_path, "4.dcm", "P4", "F1")
    data = read_sheet(tmp_path, "id,olga\nA1,0\n12,0\nB1,0\nC1,0\nD1,0\nE1,0\nF1,0\n")
    assert get_labels(data) == {"a1": "normal"}
    assert data.exclusions == {"rows with an ambiguous match": 6}


def test_patient_column_joins_spellings_and_needs_value(tmp_path):
    create_exams(tmp_path, "A1", "A2")
    data = read_sheet(tmp_path, "id,olga,mrn\nA1,0,7\nA2,II,007\n", patient_column="mrn")
    assert [image.patient for image in data.images] == ["007", "007"]
    with pytest.raises(DataError, match=r"\(cell C2\), so one patient could be on both sides"):
        read_sheet(tmp_path, "id,olga,mrn\nA1,0,\n", patient_column="mrn")


def test_numbered_subdirectory_is_no_id(tmp_path):
    create_exams(tmp_path, "1/1", "1/2", "2/1", "4/1", "9/3")
    data = read_sheet(tmp_path, "id,olga\n1,0\n2,II\n3,II\n4,0\n")
    assert [image.patient for image in data.images] == ["1", "1", "2", "4"]


def test_dicom_files_match_by_accession_number_or_patient_id(tmp_path):
    create_dicom_file(tmp_path, "1.dcm", "P1", "0011")
    create_dicom_file(tmp_path, "2.dcm", "P1", "0012")
    create_dicom_file(tmp_path, "3.dcm", "P1", "0012", Manufacturer="Antrum")
    by_exam = read_sheet(tmp_path, "id,olga\n11,0\n12,II\n")
    assert [(each.path.name, each.label, each.patient, each.exam) for each in by_exam.images] == [
        ("1.dcm", "normal", "p1", "11"),
        ("2.dcm", "atrophic", "p1", "12"),
    ]
    by_patient = read_sheet(tmp_path, "id,olga\np1,II\n")
    assert [image.label for image in by_patient.images] == ["atrophic", "atrophic"]


def test_directory_with_label_file_reads_optional_columns(tmp_path):
    create_exams(tmp_path, "a")
    header = ["path", "label", "patient", "exam", "site", "source_hash", "Note"]
    row = ["exams/a/1.jpg", "normal", "P1", "E1", "antrum", "12e4", "=1"]
    save_csv(tmp_path / "labels.csv", header, [row])
    (image,) = read_labelled_data(tmp_path).images
    assert (image.exam, image.site, image.source_hash) == ("e1", "antrum", "12e4")
    assert image.attributes == (("Note", "=1"),)


def test_label_file_keeps_hospital_site_as_attribute(tmp_path):
    create_exams(tmp_path, "a")
    rows = [["path", "label", "patient", "site"], ["exams/a/1.jpg", "normal", 1, "North"]]
    build_workbook(rows).save(tmp_path / "labels.xlsx")
    data = read_labelled_data(tmp_path / "labels.xlsx")
    assert (data.images[0].site, data.images[0].attributes) == (None, (("site", "North"),))
    assert "'North' in cell D2" in data.report[0]
