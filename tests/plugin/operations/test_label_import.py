"""Importing a sheet of pathology results."""

from dataclasses import replace

import pytest

from monai_bundle.core.errors import DataError
from monai_bundle.training.data.label_sheet import LabelSheetConfig
from monai_bundle.training.data.tables import read_table
from plugin.core.annotations import StudyAnnotation
from plugin.core.events import SERVICE
from plugin.database.tables import Study, StudyState
from plugin.monitoring.agreement import compute_agreement
from plugin.operations.label_import import RowStatus, apply_import, plan_import
from plugin.operations.pathology_sheet import PathologyColumns, read_accession_numbers, read_date
from plugin.review import consensus, signing
from plugin.review.reviews import ViewedState, save_review
from testkit.console import ConsoleClient
from testkit.dicom import build_study
from testkit.harness import ServiceHarness
from testkit.pipeline import SIGNER
from tests.plugin.review.helpers import list_training_labels

ACCESSION_COLUMNS = PathologyColumns()


def write_sheet(directory, text, **options):
    (directory / "sheet.csv").write_text(text)
    config = LabelSheetConfig(directory / "sheet.csv", "id", "olga", ("II", "III", "IV"))
    return replace(config, **options)


def build_exam(patient, accession_number, date="20240131"):
    return build_study(patient=patient, AccessionNumber=accession_number, StudyDate=date)


def run_import(pipeline, config, columns=ACCESSION_COLUMNS):
    """Import the sheet, and return each status with the IDs of its rows."""
    plan = plan_import(pipeline.installation, config, columns)
    assert apply_import(pipeline.installation, plan, SERVICE) == []
    return {status: [row.split()[0] for row in rows] for status, rows in plan.rows.items()}


def get_imported_review(pipeline, study_id):
    with pipeline.harness.database.begin_read() as session:
        reviews = consensus.get_latest_reviews(session, session.get(Study, study_id), "atrophic")
        return reviews["pathology import"]


def test_import_gives_histology_and_no_conclusion(pipeline, tmp_path):
    pipeline.deliver_images(build_exam("P1", "00123"))
    pipeline.receive_objects(build_exam("P2", "A-7"))  # imported before it is concluded
    priority = pipeline.get_study(1).priority
    config = write_sheet(tmp_path, "id,olga,hp\n123,Stage 3,yes\na-7,I,\nB9,0,no\n")
    columns = PathologyColumns(olga_stage="OLGA", h_pylori="hp")

    statuses = run_import(pipeline, config, columns)

    assert statuses == {RowStatus.NEW: ["123", "a-7"], RowStatus.NO_STUDY: ["B9"]}
    assert pipeline.run_until_idle() == ["delivered", "delivered"]
    assert pipeline.get_study(1).priority == priority
    assert list_training_labels(pipeline.harness) == ["atrophic"] * 4 + ["normal"] * 4
    first, second = get_imported_review(pipeline, 1), get_imported_review(pipeline, 2)
    assert (first.outcome, first.olga_stage, first.h_pylori) == (None, "III", "positive")
    assert (second.histology, second.olga_stage, second.comment) == ("negative", "", "olga: I")
    with pipeline.harness.database.begin_read() as session:
        (agreement,) = compute_agreement(session).values()
        assert signing.get_review_to_sign(session, session.get(Study, 1), SIGNER) is None
    assert (agreement.histology.agreed, agreement.histology.disagreed) == (1, 1)
    assert agreement.blind.agreed == agreement.unblinded.agreed == 0

    assert run_import(pipeline, config, columns)[RowStatus.UNCHANGED] == ["123", "a-7"]
    assert len(pipeline.harness.get_events("pathology_imported")) == 2

    assert run_import(pipeline, write_sheet(tmp_path, "id,olga\n123,0\n")) == {
        RowStatus.CHANGED: ["123"]
    }
    corrected = get_imported_review(pipeline, 1)
    assert (corrected.histology, corrected.h_pylori) == ("negative", "positive")


def test_import_leaves_signature_and_clinicians_histology(pipeline, tmp_path):
    pipeline.deliver_images(build_exam("P1", "A1") + build_exam("P2", "A2"))
    pipeline.sign_study(1)
    viewed_state = ViewedState(finding="atrophic", last_image_id=2**30)
    annotation = StudyAnnotation(histology="negative")
    save_review(pipeline.installation, 2, SIGNER, viewed_state, annotation, {})
    states, signed_review_id = pipeline.run_until_idle(), pipeline.get_study(1).review_id
    sent_count = len(pipeline.archive.received)

    statuses = run_import(pipeline, write_sheet(tmp_path, "id,olga\nA1,IV\nA2,IV\n"))

    assert statuses == {RowStatus.NEW: ["A1"], RowStatus.CONFLICT: ["A2"]}
    assert (pipeline.run_until_idle(), len(pipeline.archive.received)) == (states, sent_count)
    study = pipeline.get_study(1)
    assert (study.review_id, study.has_current_signature) == (signed_review_id, True)
    assert list_training_labels(pipeline.harness) == ["atrophic"] * 4 + ["normal"] * 4


def test_import_leaves_out_uncertain_matches(pipeline, tmp_path):
    for number, accession_number in enumerate(["012", "12", "H", "W", "D", "X", "C"], 1):
        pipeline.receive_objects(build_exam(f"P{number}", accession_number)[:1])
    with pipeline.harness.database.begin_write() as session:
        session.get(Study, 3).held = True
        session.get(Study, 4).state = StudyState.WITHDRAWN
    by_accession = write_sheet(tmp_path, "id,olga\n12,0\nH,0\nW,0\nD,0\nD,II\n")
    assert run_import(pipeline, by_accession) == {
        RowStatus.AMBIGUOUS: ["12"],
        RowStatus.HELD: ["H"],
        RowStatus.WITHDRAWN: ["W"],
        RowStatus.ROWS_DISAGREE: ["D", "D"],
    }
    text = "id,olga,mrn,stage\nX,0,P1,0\nC,II,p7,0\n"
    with_patients = write_sheet(tmp_path, text, patient_column="mrn")
    assert run_import(pipeline, with_patients, PathologyColumns(olga_stage="stage")) == {
        RowStatus.OTHER_PATIENT: ["X"],
        RowStatus.CONTRADICTION: ["C"],
    }
    assert pipeline.harness.get_events("pathology_imported") == []


def test_import_by_date_selects_exam_and_rechecks_it(pipeline, tmp_path):
    pipeline.receive_objects(build_exam("007", "A1")[:1])
    pipeline.receive_objects(build_exam("007", "A2", "20250203")[1:2])
    config = write_sheet(tmp_path, "id,olga,date\n7,II,3.2.2025\n7,0,31/01/2024\n7,0,\n")
    plan = plan_import(pipeline.installation, config, PathologyColumns(date="date"))
    assert [change.study_id for change in plan.changes] == [2, 1]
    assert plan.rows[RowStatus.NO_DATE] == ["7 (line 4)"]
    with pipeline.harness.database.begin_write() as session:
        session.get(Study, 1).held = True
    assert apply_import(pipeline.installation, plan, SERVICE) == ["7 (line 3)"]
    assert get_imported_review(pipeline, 2).histology == "positive"


@pytest.fixture
def harness(tmp_path, bundle, orthanc, database_settings):
    listener = {"port": orthanc.antrum_port}
    harness = ServiceHarness(tmp_path, bundle, [orthanc.destination], listener, **database_settings)
    with orthanc.run(tmp_path), harness.run():
        yield harness


def test_commands_fetch_sheet_and_import_after_confirmation(harness, orthanc, tmp_path):
    orthanc.upload(build_exam("P1", "A1") + build_exam("P2", "A2"))
    path = write_sheet(tmp_path, "id,olga\nA1,II\n").path
    assert "found: 1." in harness.run_command("backfill", "--labels", path, "--id-column", "id")
    harness.wait_for_states("reported")
    options = ["--id-column", "ID", "--label-column", "OLGA", "--positive", "2,3,4"]
    preview = harness.run_command("import-labels", path, *options)
    assert "New pathology (1): A1 (line 2) [positive]" in preview
    assert harness.get_events("pathology_imported") == []

    harness.run_command("import-labels", path, *options, input="y\n")

    (event,) = harness.get_events("pathology_imported")
    assert event["actor"].startswith("shell:")
    assert "nothing to import" in harness.run_command("import-labels", path, *options, "--yes")
    with harness.database.begin_read() as session:
        (agreement,) = compute_agreement(session).values()
    assert agreement.histology.agreed == 1
    client = ConsoleClient(harness, "one")
    assert client.get("/next").url.endswith("/studies/1")
    page = client.open_study(1)
    assert "pathology import: no conclusion, histology positive" in page.html
    assert page.sign().status_code == 400
    page.save("accept")
    assert client.open_study(1).sign().ok


def read_date_cell(directory, text, date_format=None):
    (row,) = read_table(write_sheet(directory, f"id;date\n1;{text}\n").path, ["date"])
    return read_date(row, "date", date_format)


@pytest.mark.parametrize(
    "text", ["2024-02-01 09:30:00", "20240201", "1.2.2024", "2024/2/1", "1-Feb-24", "Feb 1, 2024"]
)
def test_read_date_accepts_unambiguous_spellings(tmp_path, text):
    assert read_date_cell(tmp_path, text) == "20240201"


def test_read_date_needs_format_for_ambiguous_date(tmp_path):
    with pytest.raises(DataError, match=r"'01/02/2024' \(cell B2\).*--date-format"):
        read_date_cell(tmp_path, "01/02/2024")
    assert read_date_cell(tmp_path, "01/02/2024", "%m/%d/%Y") == "20240102"


def test_read_accession_numbers_keeps_case_and_drops_repeats(tmp_path):
    path = write_sheet(tmp_path, "Biopsies\n\nID;olga\n Ab1 ;0\n;II\n12.0;\nAb1;0\n").path
    assert read_accession_numbers(path, "id", None) == ["Ab1", "12"]
