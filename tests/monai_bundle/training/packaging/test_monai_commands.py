"""MONAI's own commands, on a bundle."""

import json
import os
import shutil
import sys

import pytest
from monai import bundle as monai_commands

from monai_bundle.inference.manifest import METADATA_PATH, Bundle
from testkit import dicom
from testkit.isolated_environment import create_isolated_environment
from testkit.processes import invoke_command, run_process
from tests.monai_bundle.helpers import list_probabilities, run_predict

# One process, because each import of MONAI takes seconds. It starts outside the bundle.
MONAI_SESSION = """
import importlib, importlib.util, json, pkgutil, sys
import torch
from monai import bundle

root, images, output, schema = sys.argv[1:]
config, metadata = f"{root}/configs/inference.json", f"{root}/configs/metadata.json"
report = {"antrum": [importlib.util.find_spec(name) for name in ("monai_bundle", "sklearn")]}

workflow = bundle.create_workflow(config_file=config, workflow_type="infer", bundle_root=root)
report["missing_properties"] = workflow.check_properties()
bundle.verify_metadata(meta_file=metadata, filepath=schema)
bundle.verify_net_in_out("network_def", meta_file=metadata, config_file=config)
bundle.ckpt_export(config_file=config, bundle_root=root)
bundle.run(
    config_file=config,
    bundle_root=root,
    dataset_dir=images,
    output_dir=output,
    **{"evaluator#network": "@torch_network"},
)

torch.manual_seed(0)
regions = 255 * torch.rand(3, 3, 128, 128)
options = {"name": "antrum", "bundle_dir": f"{root}/..", "device": "cpu"}
networks = {
    "trained": workflow.parser.get_parsed_content("torch_network"),
    "loaded": bundle.load(**options),
    "exported": bundle.load(**options, load_ts_module=True)[0],
}
report["scores"] = {name: each.eval()(regions)[:, 0].tolist() for name, each in networks.items()}
for module in pkgutil.walk_packages([f"{root}/scripts"], "scripts."):
    importlib.import_module(module.name)
print(json.dumps(report))
"""


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("monai")


@pytest.fixture(scope="module")
def root(bundle, directory):
    return shutil.copytree(bundle, directory / "antrum")


@pytest.fixture(scope="module")
def images(drawn, directory):
    """Raster and DICOM frames, a clip, a frame that is rejected, and an unreadable file."""
    images = shutil.copytree(drawn / "atrophic/p0", directory / "images")
    stills = dicom.build_study(frames=[dicom.get_frame_pixels(), dicom.get_frame_pixels() // 8])
    clip = dicom.build_video([dicom.get_frame_pixels(index) for index in range(3)])
    for index, image in enumerate([*stills, clip]):
        dicom.save_dataset(image, images / f"{index}.dcm")
    (images / "empty.jpg").touch()
    return images


@pytest.fixture(scope="module")
def run_without_antrum(root, directory):
    metadata = json.loads((root / METADATA_PATH).read_text())
    names = ["monai", *metadata["required_packages_version"]]
    names += metadata["extra_packages_version"]
    python = create_isolated_environment(directory / "venv", names)

    def run_python(*arguments, cwd):
        process = run_process(python, "-E", *arguments, cwd=cwd)
        assert process.returncode == 0, process.stderr
        return process.stdout

    return run_python


@pytest.fixture(scope="module")
def report(run_without_antrum, root, images, directory):
    schema = os.environ.get("ANTRUM_MONAI_SCHEMA", root / "configs/metadata_schema.json")
    stdout = run_without_antrum(
        "-c", MONAI_SESSION, root, images, directory / "torch", schema, cwd=directory
    )
    return json.loads(stdout.splitlines()[-1])


def read_predictions(directory):
    return list(map(json.loads, (directory / "predictions.jsonl").read_text().splitlines()))


def test_run_without_antrum_equals_predict(run_without_antrum, root, images, tmp_path):
    (tmp_path / "predictions.jsonl").write_text("stale")
    options = "--config_file", "configs/inference.json", "--dataset_dir", images
    run_without_antrum("-m", "monai.bundle", "run", *options, "--output_dir", tmp_path, cwd=root)
    expected = run_predict(root, images)
    assert {each["outcome"] for each in expected} >= {"positive", "not_assessable"}
    assert read_predictions(tmp_path) == expected
    assert (tmp_path / "predictions.jsonl").stat().st_mode & 0o777 == 0o600


def test_bundle_has_required_properties_without_antrum(report):
    assert (report["antrum"], report["missing_properties"]) == ([None, None], [])


def test_load_and_ckpt_export_return_trained_network(report):
    scores = report["scores"]
    assert len(set(scores["trained"])) == 3
    assert scores["loaded"] == scores["trained"]
    assert scores["exported"] == pytest.approx(scores["trained"], abs=1e-3)


@pytest.mark.usefixtures("report")
def test_run_with_torch_network_equals_predict(root, images, directory):
    """`predict` also shows that the bundle is still intact after ckpt_export."""
    pairs = zip(read_predictions(directory / "torch"), run_predict(root, images), strict=True)
    for actual, expected in pairs:
        assert list_probabilities(actual) == pytest.approx(list_probabilities(expected), abs=1e-3)


@pytest.fixture
def run_config(root, monkeypatch):
    """Runs one of the bundle's configs in this process, where Antrum is installed."""
    monkeypatch.chdir(root)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield lambda name, **options: monai_commands.run(config_file=f"configs/{name}.json", **options)
    for name in [name for name in sys.modules if name.partition(".")[0] == "scripts"]:
        del sys.modules[name]


def test_run_names_missing_dataset_directory(run_config):
    with pytest.raises(RuntimeError) as error:
        run_config("inference", dataset_dir="absent")
    assert "absent does not exist" in str(error.value.__cause__)


def test_train_config_writes_bundle_of_antrum_train(run_config, other_bundle, drawn, tmp_path):
    run_config("train", dataset_dir=str(drawn), output_dir=str(tmp_path / "new"), evaluate="false")
    assert Bundle.open(tmp_path / "new").manifest == Bundle.open(other_bundle).manifest


def test_evaluate_config_writes_output_of_antrum_evaluate(run_config, root, drawn, tmp_path):
    run_config("evaluate", dataset_dir=str(drawn), output_dir=str(tmp_path))
    expected = invoke_command("evaluate", drawn, "--bundle", root, "--json").stdout
    assert json.loads((tmp_path / "evaluation.json").read_text()) == json.loads(expected)
