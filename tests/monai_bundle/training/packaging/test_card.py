import re

from monai_bundle.training.evaluation.metrics import ClassificationMetrics
from monai_bundle.training.evaluation.validation import Evaluation
from monai_bundle.training.packaging.card import select_public_subgroups


def test_card_has_plots_and_validation_status(bundle):
    card = (bundle / "docs/README.md").read_text()
    plot_names = re.findall(r"\]\((\w+\.png)\)", card)
    assert sorted(plot_names) == ["calibration.png", "confusion.png", "curves.png", "roc.png"]
    assert all((bundle / "docs" / name).stat().st_size > 5000 for name in plot_names)
    expected_phrases = "Research only", "too few patients", "colour only, AUC", "CC BY 4.0"
    assert all(phrase in card for phrase in expected_phrases)


def test_bundle_contains_no_training_file_path(bundle, drawn):
    assert not any(str(drawn).encode() in path.read_bytes() for path in bundle.rglob("*.*"))


def test_select_public_subgroups_keeps_only_large_categories_of_named_columns():
    counts = {"large": 5, "small": 4}
    ward = {name: ClassificationMetrics(assessed_patients=count) for name, count in counts.items()}
    evaluation = Evaluation.model_construct(subgroups={"Ward": ward})
    assert not select_public_subgroups(evaluation, named_subgroups=False).subgroups
    public = select_public_subgroups(evaluation, named_subgroups=True)
    assert list(public.subgroups["Ward"]) == ["large"]
