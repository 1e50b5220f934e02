import re
import sys

import pytest
import torch
from safetensors.torch import load_file

from monai_bundle.core.errors import DataError
from monai_bundle.inference.backbone_file import load_backbone, load_teacher_projection
from monai_bundle.pretraining import pretrain
from monai_bundle.training.config import NARROW_BACKBONE_PATH, WIDE_BACKBONE_PATH
from testkit.processes import ANY_FRAME, invoke_command


@pytest.fixture
def run_pretrain(drawn, tmp_path):
    """A function that runs `antrum pretrain` with a tiny teacher, and returns the final loss."""
    from transformers import Dinov2Config, Dinov2Model

    torch.manual_seed(0)
    config = Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)
    Dinov2Model(config).save_pretrained(tmp_path / "teacher")

    def run_command(output_path, *options):
        options += ("--teacher", tmp_path / "teacher", "--batch-size", 8, "--reuse", 4)
        stdout = invoke_command("pretrain", drawn, "--out", output_path, *options).stdout
        return float(re.search(r"Final loss ([\d.]+);", stdout)[1])

    return run_command


def test_pretrain_lowers_loss_and_writes_reusable_backbone(run_pretrain, drawn, tmp_path):
    first, second = tmp_path / "first.safetensors", tmp_path / "second.safetensors"
    assert run_pretrain(first, "--steps", 80) < 1.8
    run_pretrain(second, "--steps", 2, "--start", first, "--seed", 1)
    torch.testing.assert_close(
        load_teacher_projection(second), load_teacher_projection(first), atol=0.03, rtol=0
    )
    before, after = load_file(first), load_file(second)
    assert not before["0.0.weight"].equal(after["0.0.weight"])
    assert before["0.1.num_batches_tracked"] == after["0.1.num_batches_tracked"] == 40
    invoke_command(
        "train", drawn, "--out", tmp_path / "b", "--backbone", second, "--no-evaluate", *ANY_FRAME
    )
    assert "DINOv2" not in (tmp_path / "b/docs/README.md").read_text()


def test_pretrain_writes_wide_backbone_unless_started_from_narrow(run_pretrain, tmp_path):
    run_pretrain(tmp_path / "wide", "--steps", 1, "--wide")
    assert load_backbone(tmp_path / "wide").wide
    with pytest.raises(DataError, match="is a narrow backbone"):
        run_pretrain(tmp_path / "widened", "--wide", "--start", NARROW_BACKBONE_PATH)


def test_pretrain_prunes_and_distils_backbone_without_transformers(drawn, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(pretrain, "_PRUNING_CROP_COUNT", 32)
    pruned, distilled = tmp_path / "pruned.safetensors", tmp_path / "distilled.safetensors"
    command = ("pretrain", drawn, "--teacher", WIDE_BACKBONE_PATH, "--batch-size", 8, "--steps", 2)
    invoke_command(*command, "--out", pruned, "--prune", WIDE_BACKBONE_PATH)
    invoke_command(*command, "--out", distilled, "--start", pruned)

    assert not load_backbone(distilled).wide
    assert load_teacher_projection(distilled).shape == (384, 544)
    before, after = load_file(pruned), load_file(distilled)
    assert all(tensor.isfinite().all() for tensor in after.values())
    assert not before["3.mix_out.1.bias"].equal(after["3.mix_out.1.bias"])
    for key in before:
        if key.startswith("0.1.") or "running" in key:
            assert before[key].equal(after[key]), key
    # Loading rounds the convolution weights to bfloat16 precision.
    torch.testing.assert_close(after["0.0.weight"], before["0.0.weight"], rtol=0.01, atol=1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--prune", WIDE_BACKBONE_PATH, "--start", NARROW_BACKBONE_PATH), "Use only one"),
        (("--prune", WIDE_BACKBONE_PATH, "--wide"), "cannot be combined with --wide"),
        (("--prune", NARROW_BACKBONE_PATH), "needs a wide backbone"),
        ((), "needs --prune or --start"),
    ],
)
def test_pretrain_rejects_incompatible_options(drawn, tmp_path, options, message):
    options += ("--teacher", WIDE_BACKBONE_PATH)
    with pytest.raises(DataError, match=message):
        invoke_command("pretrain", drawn, "--out", tmp_path / "backbone", *options)


def test_pretrain_rejects_missing_teacher_file(drawn, tmp_path):
    options = ("--teacher", tmp_path / "missing.safetensors", "--prune", WIDE_BACKBONE_PATH)
    with pytest.raises(DataError, match=r"missing\.safetensors is not a backbone"):
        invoke_command("pretrain", drawn, "--out", tmp_path / "backbone", *options)
