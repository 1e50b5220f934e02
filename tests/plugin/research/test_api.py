"""The public Python API. tests/end_to_end/test_guide.py runs the example of its documentation."""

import csv
import io
import re
import shutil
import sys
from base64 import b64decode
from pathlib import Path

import pytest
from PIL import Image

import antrum
from testkit.processes import invoke_command, run_process

FORMULA_NAME, MARKUP_NAME = "=1+1.jpg", "<b>damaged.jpg"


@pytest.fixture
def file_names(drawn, tmp_path, monkeypatch):
    """The names of a positive frame and of an unreadable file, in the working directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(min(drawn.glob("atrophic/*/*")), FORMULA_NAME)
    Path(MARKUP_NAME).write_text("no image")
    return [FORMULA_NAME, MARKUP_NAME]


def test_public_names_load_neither_torch_nor_monai():
    script = (
        "import sys; from antrum import Model, Results, evaluate, load_model, train; "
        "print({'torch', 'monai'} & set(sys.modules))"
    )
    assert run_process(sys.executable, "-c", script, check=True).stdout == "set()\n"


def test_results_convert_to_table_and_to_escaped_html(bundle, file_names):
    results = antrum.load_model(bundle).predict(file_names)
    assert [(row["path"], row["outcome"]) for row in results.to_table()] == [
        (FORMULA_NAME, "positive"),
        (MARKUP_NAME, "not_assessable"),
    ]
    for markup in (results._repr_html_(), results[1]._repr_html_()):
        assert "&lt;b&gt;damaged.jpg" in markup
    content = re.search(r'base64,([^"]+)"', results[0]._repr_html_())[1]
    assert Image.open(io.BytesIO(b64decode(content))).width < 640, "the border is cropped"


def test_predict_writes_same_csv_as_api_and_no_formula(bundle, file_names):
    invoke_command("predict", *file_names, "--bundle", bundle, "--csv", "command.csv")
    antrum.load_model(bundle).predict(file_names).to_csv("api.csv")
    text = Path("command.csv").read_text("utf-8-sig")
    assert text == Path("api.csv").read_text("utf-8-sig")
    assert next(csv.DictReader(text.splitlines()))["path"] == f"'{FORMULA_NAME}"


def test_load_model_raises_public_error_for_missing_bundle(tmp_path):
    with pytest.raises(antrum.AntrumError, match="missing"):
        antrum.load_model(tmp_path / "missing")
