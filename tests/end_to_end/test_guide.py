"""The commands of docs/first-model.md and the example of docs/python.md, run as written."""

import csv
import json
import re
import shlex
from contextlib import closing
from pathlib import Path

import openpyxl
from PIL import Image

import antrum
from monai_bundle.inference.manifest import Bundle
from monai_bundle.training.evaluation import cross_validation
from plugin import registry
from plugin.demo.drawing import FINDING, draw_data_set
from testkit.harness import ServiceHarness
from testkit.processes import ANY_FRAME, invoke_command
from testkit.requirements import ROOT

HEADER = ("Accession", "Patient", "OLGA", "Sex")
NORMAL_STAGES, ATROPHIC_STAGES = (0, "0 "), ("II", "stage 3", " iv ", 1)
# Of each class. 20 must get a conclusion, and the filter rejects 2% of valid frames by design.
PATIENT_COUNT = 21


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


def read_guide_commands():
    script = "".join(read_code_blocks("first-model.md", "sh")).replace("\\\n", "")
    return [shlex.split(line.removeprefix("antrum ")) for line in script.splitlines()]


TRAIN, EVALUATE, PREDICT, *DEPLOYMENT_COMMANDS = read_guide_commands()


def draw_exams(directory, first_number):
    """Write one directory for each exam, and return the rows of their sheet."""
    drawn = draw_data_set(Path("drawn"), PATIENT_COUNT, frames=4, first_seed=first_number)
    directory.mkdir()
    rows = []
    for number, exam in enumerate(sorted(drawn.glob("*/*")), first_number):
        stages = ATROPHIC_STAGES if exam.parent.name == FINDING else NORMAL_STAGES
        rows.append((number, f"P{number}", stages[number % len(stages)], "FM"[number % 2]))
        exam.rename(directory / f"{number:08}")
    return rows


def write_csv_sheet(name, rows):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([HEADER, *rows])


def run_evaluate(data, sheet, *options):
    """Run the guide's test on other data, with `options` in place of its --attach and --out."""
    sheet_options = EVALUATE[EVALUATE.index("--id-column") : EVALUATE.index("--attach")]
    result = invoke_command("evaluate", data, "--labels", sheet, *sheet_options, *options, "--json")
    return json.loads(result.stdout)


def test_guide_leads_to_externally_tested_model(tmp_path, monkeypatch, subtests):
    monkeypatch.setattr(cross_validation, "REPEAT_COUNT", 1)
    monkeypatch.setattr(cross_validation, "FOLD_COUNT", 3)  # fits 6 models, not 15
    monkeypatch.chdir(tmp_path)
    training_rows = draw_exams(Path("exams"), 1000)
    workbook = openpyxl.Workbook()
    for row in [
        ["Gastric biopsies"],
        [],
        [f" {name.lower()} " for name in HEADER],
        *training_rows,
        [],
        [7001, "P7001", "II", "F"],
        [7002, "P7002", None, "M"],
    ]:
        workbook.active.append(row)
    workbook.save("pathology.xlsx")
    write_csv_sheet("external.csv", external_rows := draw_exams(Path("external"), 2000))

    output = invoke_command(*TRAIN, *ANY_FRAME).output
    trained = Bundle.open(Path("model"))
    with subtests.test("training leaves the model for research only"):
        assert "7001" in output
        manifest, thresholds = trained.manifest, trained.manifest.decision_config.study
        assert (manifest.validated, manifest.evidence_level) == (False, "cross-validated")
        assert manifest.decision_config.image.calibrated
        assert thresholds.calibrated
        assert thresholds.negative_below == thresholds.positive_above
        card = Path("model/docs/README.md").read_text()
        assert "Research only" in card
        assert f"sensitivity of 0.9 is {thresholds.positive_above:.3f}" in card
        assert Path("internal-results/roc.pdf").is_file()

    with subtests.test("training exams cannot pass as a test"):
        write_csv_sheet("training.csv", training_rows[:2] + training_rows[-2:])
        resized_path = min(Path("exams").glob("*/*")).absolute()
        Image.open(resized_path).resize((800, 640)).save(resized_path)
        in_sample = run_evaluate("exams", "training.csv", "--attach", "Own exams")
        assert (in_sample["external"], in_sample["validated"]) == (False, False)
        assert "trained on 16 of these frames" in in_sample["not_validated_because"][0]
        assert "nearly identical" in in_sample["known_frames"][str(resized_path)]
        card = Path("model/docs/README.md").read_text()
        assert "Own exams" in card
        assert resized_path.parent.name not in card, "it is an accession number"

    with subtests.test("a small test is compared, and does not pass"):
        write_csv_sheet("small.csv", external_rows[:3] + external_rows[-3:])
        options = "--compare", "model", "--specificity", 0.5, "--out", "small"
        small = run_evaluate("external", "small.csv", *options)
        assert small == json.loads(Path("small/metrics.json").read_text())
        assert small["operating_point"]["chosen_on"] == "test data"
        assert (small["comparison"]["exams"], small["comparison"]["auc_difference"]) == (6, 0)
        assert small["patient"]["auc"] == 1
        assert [reason[:16] for reason in small["not_validated_because"]] == ["too few patients"]

    assert "the external test passed" in invoke_command(*EVALUATE).output
    model = antrum.load_model("model")
    assert (model.validated, model.hash) == (True, trained.hash)
    assert "Research only" not in Path("model/docs/README.md").read_text()

    harness = ServiceHarness(tmp_path, None)
    with closing(harness.database):

        def get_active_bundle():
            with harness.database.begin_read() as session:
                return registry.get_active_bundle(harness.installation, session)

        for command in DEPLOYMENT_COMMANDS:
            invoke_command(*command)
        assert get_active_bundle().manifest.validated

        swapped_rows = [(*row[:2], "II" if row[2] in NORMAL_STAGES else 0) for row in external_rows]
        write_csv_sheet("swapped.csv", swapped_rows)
        run_evaluate("external", "swapped.csv", "--attach", "Third hospital")
        harness.run_command("model", "add", "model")
        active = get_active_bundle()
        assert (active.manifest.validated, active.hash) == (False, trained.hash)
        assert [test.passed for test in active.manifest.attached.tests] == [False, True, False]
        assert "Third hospital" in (active.root / "docs/README.md").read_text()

    # The rest needs no minimum of patients, so all but four exams are removed to save time.
    for exam in sorted(Path("external").iterdir())[2:-2]:
        exam.move_into("drawn")
    invoke_command(*PREDICT)
    conclusions = Path("conclusions.csv").read_text("utf-8-sig")
    outcomes = [row["outcome"] for row in csv.DictReader(conclusions.splitlines())]
    assert outcomes == ["negative", "negative", "positive", "positive"]
    exec(read_code_blocks("python.md", "python")[0], namespace := {})
    assert namespace["evaluation"].patient.auc == 1
    assert namespace["positive_frames"]
    assert Path("studies.csv").read_text("utf-8-sig") == conclusions
