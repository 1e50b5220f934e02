"""Helpers that the tests of several packages share."""

import json
import warnings

import torch

from monai_bundle.inference.loading import load_component, load_scorer
from monai_bundle.inference.manifest import Bundle
from monai_bundle.inference.transforms import ExtractRegionsd
from testkit import dicom
from testkit.processes import invoke_command


def run_predict(bundle_root, *arguments):
    """Return the objects that `antrum predict --json` prints."""
    stdout = invoke_command("predict", *arguments, "--bundle", bundle_root, "--json").stdout
    return [json.loads(line) for line in stdout.splitlines()]


def list_probabilities(result):
    """Return the probabilities of a frame's JSON object and of its regions."""
    return [result["probability"], *(region["probability"] for region in result["regions"])]


def assert_graphs_match_network(bundle_root):
    """Assert that the ONNX graphs, model.pt and any model.ts compute the same output."""
    bundle = Bundle.open(bundle_root)
    scorer = load_scorer(bundle)
    patches = scorer.preprocessing({"image": dicom.get_frame_pixels()}, end=3)
    patches = ExtractRegionsd("image", whole_frame=bool(scorer.inferer.frame_encoder))(patches)
    networks = [scorer.network]
    if bundle.manifest.format > 1:
        with warnings.catch_warnings(action="ignore"):
            networks.append(torch.jit.load(bundle.root / "models/model.ts"))
    with torch.no_grad():
        expected = scorer.inferer(patches["image"], load_component(bundle, "torch_network"))
        assert expected[..., 0].std() > 0.05
        for network in networks:
            actual = scorer.inferer(patches["image"], network)
            torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
