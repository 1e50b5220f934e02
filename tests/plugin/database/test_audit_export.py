"""Reading the audit log with `antrum audit show` and `antrum audit export`."""

import csv
import io
import json

import pytest

from plugin.core.errors import ApplicationError
from testkit.dicom import build_study
from testkit.harness import ServiceHarness


def test_audit_shows_and_exports_patient_history_with_formula_escaped(
    tmp_path, pacs, database_settings
):
    formula = '=1+1,"x"'
    with ServiceHarness(tmp_path, None, **database_settings).run() as harness:
        pacs.send_images(
            (images := build_study(2, patient=formula)) + build_study(1, patient="P2"), harness.port
        )
        harness.wait_for_states("collected", "collected")
    output = harness.run_command("audit", "show", "--patient", formula)
    assert (output.count("image_received by PACS"), output.count("study_collected")) == (2, 1)
    assert harness.run_command("audit", "show", "--study", images[0].StudyInstanceUID) == output

    rows = list(
        csv.DictReader(io.StringIO(harness.run_command("audit", "export", "--patient", formula)))
    )
    assert [row["patient_id"] for row in rows] == [f"'{formula}"] * 3
    events = json.loads(harness.run_command("audit", "export", "--format", "json"))
    assert [event["id"] for event in events] == list(range(1, len(events) + 1))
    assert (events[1]["details"]["patient_id"], events[-1]["kind"]) == (formula, "history_read")
    with pytest.raises(ApplicationError, match="No study on record"):
        harness.run_command("audit", "show", "--patient", "P3")
