"""Writing the model card, which is docs/README.md in a bundle, and its plots."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from monai_bundle.core.private_files import create_private_file
from monai_bundle.frames.loader import load_frame
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.attachment import update_card
from monai_bundle.inference.heat_maps import draw_cropped_heat_map
from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import CARD_FRAMES_PATH, CARD_PATH, Bundle
from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.labelled_image import NORMAL_LABEL
from monai_bundle.training.data.sampling import sample_round_robin
from monai_bundle.training.estimators.model import FittedModel
from monai_bundle.training.evaluation.cross_validation import CrossValidationRepeat
from monai_bundle.training.evaluation.intervals import MIN_PATIENTS_FOR_INTERVAL
from monai_bundle.training.evaluation.levels import predict_levels
from monai_bundle.training.evaluation.tables import (
    INTERVAL_NOTE,
    format_operating_point,
    format_tables,
)
from monai_bundle.training.evaluation.validation import Evaluation
from monai_bundle.training.packaging import plots
from monai_bundle.training.packaging.figures import draw_figures

# These hold file names, which often contain patients' names, or values from a label sheet.
_PRIVATE_FIELDS = {"duplicates", "unusable", "known_frames", "comparison", "flow"}


def write_card(
    bundle: Bundle,
    model: FittedModel,
    config: TrainingConfig,
    evaluation: Evaluation,
    repeats: Sequence[CrossValidationRepeat],
    *,
    card_frames: bool = False,
    named_subgroups: bool = False,
) -> None:
    """Write the card. `card_frames` adds training frames, which may show burned-in names.

    It has subgroups only if `named_subgroups`, because a column that was selected automatically
    may hold the names of staff.
    """
    docs_directory, dataset = bundle.root / "docs", model.dataset
    docs_directory.mkdir()
    plots.plot_gam_curves(model.head, docs_directory / "curves.png")
    heat_maps = list(_draw_example_heat_maps(bundle, dataset)) if card_frames else []
    if heat_maps:
        with create_private_file(bundle.root / CARD_FRAMES_PATH) as file:
            plots.plot_heat_maps(heat_maps, file)
    if repeats:
        predictions = [predict_levels(dataset, repeat) for repeat in repeats]
        for stem, figure in draw_figures(evaluation, predictions).items():
            figure.savefig(docs_directory / f"{stem}.png", dpi=120)

    evaluation = select_public_subgroups(evaluation, named_subgroups=named_subgroups)
    evaluation_json = evaluation.model_dump_json(indent=2, exclude=_PRIVATE_FIELDS)
    (docs_directory / "evaluation.json").write_text(evaluation_json + "\n", "utf-8")
    environment = Environment(
        loader=PackageLoader("monai_bundle", "docs"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    labelled_patients = {(image.label, image.patient) for image in dataset.images}
    card = environment.get_template("card.md.jinja").render(
        manifest=bundle.manifest,
        decision_config=bundle.manifest.decision_config,
        bundle_hash=bundle.hash,
        training_config=config,
        input_size=dataset.feature_extractor.input_size,
        backbone_name=config.external_backbone or "ShuffleNet V1",
        evaluation=evaluation,
        tables=[
            [list(map(_escape_markdown, row)) for row in table]
            for table in format_tables(evaluation)
        ],
        interval_note=INTERVAL_NOTE,
        operating_point=(point := evaluation.operating_point) and format_operating_point(point),
        frame_counts=sorted(Counter(record.image.label for record in dataset.records).items()),
        patient_counts=Counter(label for label, _ in labelled_patients),
        rejection_counts=Counter(evaluation.unusable.values()).most_common(),
        has_heat_maps=bool(heat_maps),
    )
    (bundle.root / CARD_PATH).write_text(card, "utf-8")
    update_card(bundle.root)


def select_public_subgroups(evaluation: Evaluation, *, named_subgroups: bool) -> Evaluation:
    """Return a copy without the categories that are small enough to identify a patient."""
    subgroups = {
        column: {
            category: metrics
            for category, metrics in categories.items()
            if metrics.assessed_patients >= MIN_PATIENTS_FOR_INTERVAL
        }
        for column, categories in evaluation.subgroups.items()
    }
    return evaluation.model_copy(update={"subgroups": subgroups if named_subgroups else {}})


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\|`*_\[\]]", r"\\\g<0>", " ".join(text.split()))


def _draw_example_heat_maps(
    bundle: Bundle, dataset: FeatureDataset
) -> Iterator[tuple[str, Pixels]]:
    """Yield (title, heat map) for two random training frames of each class."""
    scorer = load_scorer(bundle)
    indices = np.flatnonzero(dataset.is_usable & ~dataset.is_other)
    order = sample_round_robin(dataset.is_positive[indices], np.random.default_rng(0))
    records = (dataset.records[index] for index in indices[order[:4]])
    for record in sorted(records, key=lambda record: record.image.label):
        for result in scorer.score_file(record.image.path):
            if result.frame == record.frame_number and result.probability is not None:
                frame = load_frame(record.image.path, record.frame_number)
                label = "normal" if record.image.label == NORMAL_LABEL else "finding"
                title = f"labelled {label}: {result.probability:.0%}"
                yield title, draw_cropped_heat_map(frame, result.regions)
