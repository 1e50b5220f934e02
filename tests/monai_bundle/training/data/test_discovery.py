import csv
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from monai_bundle.core.errors import DataError
from monai_bundle.inference.manifest import Bundle
from monai_bundle.training.data.discovery import read_labelled_images
from testkit import requirements
from testkit.processes import ANY_FRAME, invoke_command

VALID_CSV = """path,label,patient
img/a.jpg,normal,p1
img/b.jpg,normal,p2
img/c.jpg,atrophic,p3
img/d.jpg,atrophic,p4
"""


@pytest.fixture
def write_labels(tmp_path):
    (tmp_path / "img").mkdir()
    for name in "abcd":
        (tmp_path / "img" / f"{name}.jpg").touch()

    def write_file(text, encoding="utf-8"):
        (tmp_path / "labels.csv").write_bytes(text.encode(encoding))
        return tmp_path / "labels.csv"

    return write_file


@pytest.mark.parametrize(
    "text",
    [
        VALID_CSV.replace(",", ";").replace("\n", "\r\n"),
        VALID_CSV.replace(",", "\t"),
        "\ufeff" + VALID_CSV,
        "sep=;\n" + VALID_CSV.replace(",", ";"),
        "Labels, by patient\n,,\n" + VALID_CSV.replace("\n", ",\n,,\n\n"),
        VALID_CSV.replace("path,label,patient", " Path , LABEL,Patient").replace(
            "normal,p1", "Normal , P1"
        ),
        VALID_CSV.replace("/", "\\"),
        VALID_CSV + VALID_CSV,
        VALID_CSV.replace("patient", "patient,note").replace("p2", 'p2,"pale,\nthin, flat, dry"'),
        VALID_CSV.replace("patient", "patient,note").replace("p2", 'p2,a 5" scope'),
        VALID_CSV.replace("p1", "p1\u200b\0"),
        "\n".join(
            ",".join(f'"{cell}"' for cell in line.split(",")[::-1]) for line in VALID_CSV.split()
        ),
    ],
)
def test_read_labelled_images_accepts_spreadsheet_variants(write_labels, text):
    expected = read_labelled_images(write_labels(VALID_CSV))
    assert (expected[0].path.name, expected[0].label, expected[0].patient) == (
        "a.jpg",
        "normal",
        "p1",
    )
    images = read_labelled_images(write_labels(text))
    assert [replace(image, attributes=()) for image in images] == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (VALID_CSV.replace(",patient", ",case"), "no 'patient' column.*both sides of a split"),
        (VALID_CSV.replace("p2", ""), "line 3: no patient"),
        (VALID_CSV.replace("p2", "#N/A"), "line 3: no patient"),
        (VALID_CSV.replace("p2", "1.23457E+11"), "line 3: the patient is '1.23457E.11' .cell C3"),
        (VALID_CSV.replace("p2", '"1,23457E+11"'), "line 3: .*spreadsheet has destroyed"),
        (VALID_CSV.replace("p2", "#BEZUG!"), "line 3: .*spreadsheet has destroyed"),
        (VALID_CSV.replace("p2", "########"), "line 3: .*spreadsheet has destroyed"),
        (VALID_CSV.replace("p2", '"p2'), "line 3: a quote is not closed"),
        (VALID_CSV.replace("p2", '"p2').replace("p3", '"p3'), "line 3: a quote is not closed"),
        ('path,note,label,patient\na,",atrophic,p1\nb,",normal,p2', "line 2: a quote is not"),
        (VALID_CSV.replace("p2", "Doe, J"), "line 3: more cells"),
        (VALID_CSV.replace("b.jpg", "missing.jpg"), "1 of 4 images do not exist: .*missing.jpg"),
        (VALID_CSV.replace("atrophic", "normal"), "one finding.*Found: normal"),
        (VALID_CSV.replace("atrophic,p4", "atropic,p4"), "Found: atrophic, atropic, normal"),
        (VALID_CSV.replace("p4", "P3"), "'atrophic' occurs in only one patient"),
        (VALID_CSV + "img/a.jpg,atrophic,p1", "more than one label: .*a.jpg"),
        (VALID_CSV, "usable image labelled 'atrophic': c.jpg .could not be read"),
        ("", "no 'path' or"),
    ],
)
def test_train_with_invalid_labels_names_error_and_writes_nothing(
    write_labels, tmp_path, text, message
):
    with pytest.raises(DataError, match=message):
        invoke_command("train", write_labels(text), "--out", tmp_path / "bundle")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["img", "labels.csv"]


def test_read_labelled_images_rejects_utf_16(write_labels):
    with pytest.raises(DataError, match="Save it as CSV UTF-8"):
        read_labelled_images(write_labels(VALID_CSV, "utf-16"))


def test_read_labelled_images_asks_to_unpack_archive(write_labels, tmp_path):
    archive = shutil.make_archive(tmp_path / "data", "zip", tmp_path / "img")
    with pytest.raises(DataError, match="Unpack it first"):
        read_labelled_images(Path(archive))


@pytest.mark.parametrize("name", ["p2/report.pdf", "p2.zip"])
def test_read_labelled_images_names_patient_without_images(tmp_path, name):
    for path in (tmp_path / "normal/p1/1.jpg", tmp_path / "normal" / name):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    with pytest.raises(DataError, match=r"no image or DICOM file: .*p2"):
        read_labelled_images(tmp_path)


def test_read_labelled_images_rejects_directory_without_patients(write_labels, tmp_path):
    write_labels(VALID_CSV).unlink()
    with pytest.raises(DataError, match=r"not in a patient's directory.*give --labels"):
        read_labelled_images(tmp_path)


def test_train_reads_egid_download(tmp_path, drawn):
    for task in ("2.Presence_of_atrophy", "3.Sibling"):
        for label, directory_name in (("atrophic", "1.atrophic"), ("normal", "2.non-atrophic")):
            for index, path in enumerate((drawn / label).glob("*/*.jpg")):
                patient_directory = (
                    tmp_path / "download/EGID" / task / directory_name / path.parent.name
                )
                patient_directory.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, patient_directory / f"{patient_directory.name}({index}).bmp")
    assert Counter(image.label for image in read_labelled_images(tmp_path / "download")) == {
        "atrophic": 12,
        "normal": 12,
    }
    invoke_command(
        "train", tmp_path / "download", "--out", tmp_path / "bundle", "--no-evaluate", *ANY_FRAME
    )
    assert Bundle.open(tmp_path / "bundle").manifest.finding.code == "84568007"


def test_train_joins_gastrohun_sites_to_olga_stages(tmp_path, drawn):
    download = tmp_path / "download"
    shutil.copytree(
        requirements.require_data("gastrohun-labels"),
        download / "metadata",
        copy_function=shutil.copyfile,
    )
    (download / "metadata").chmod(0o700)
    table_path = download / "metadata/image_classification.csv"
    header, *rows = csv.reader(table_path.read_text().splitlines())
    (download / "images/any").mkdir(parents=True)
    placeholder_paths = sorted(drawn.glob("*/*/*.jpg"))
    for index, row in enumerate(rows):
        (download / "images/any" / row[2]).symlink_to(
            placeholder_paths[index % len(placeholder_paths)]
        )

    labelled_images = read_labelled_images(download)
    for label, image_count, patient_count in (("normal", 398, 101), ("atrophic", 214, 61)):
        patients = [image.patient for image in labelled_images if image.label == label]
        assert (len(patients), len(set(patients))) == (image_count, patient_count)

    selected_names = {
        image.path.name
        for label in ("normal", "atrophic", "other")
        for image in [image for image in labelled_images if image.label == label][:8]
    }
    with table_path.open("w") as file:
        csv.writer(file).writerows([header, *(row for row in rows if row[2] in selected_names)])
    invoke_command("train", download, "--out", tmp_path / "bundle", "--no-evaluate", *ANY_FRAME)
    assert Bundle.open(tmp_path / "bundle").manifest.checks_site
