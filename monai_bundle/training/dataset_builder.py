"""Building the feature dataset that a new model is trained on."""

from monai_bundle.core.errors import DataError
from monai_bundle.core.progress import ProgressCallback, ignore_progress
from monai_bundle.inference.backbone_file import load_backbone
from monai_bundle.inference.external_backbone import ExternalExtractor
from monai_bundle.inference.frame_encoder import SHIPPED_ENCODER_PATH, FrameEncoder
from monai_bundle.inference.manifest import (
    Finding,
)
from monai_bundle.inference.network import FeatureExtractor, ShuffleNetExtractor
from monai_bundle.training.config import (
    Profile,
    TrainingConfig,
)
from monai_bundle.training.data.discovery import check_patients_per_label, get_finding_label
from monai_bundle.training.data.feature_dataset import FeatureDataset
from monai_bundle.training.data.labelled_image import (
    OTHER_LABEL,
    LabelledImage,
    format_truncated_list,
)


def build_dataset(
    images: list[LabelledImage],
    config: TrainingConfig,
    finding: Finding | None = None,
    progress: ProgressCallback = ignore_progress,
) -> FeatureDataset:
    """Return the features of `images`. Raises DataError if they cannot be trained on.

    By default, `finding` is derived from their label.
    """
    scope = config.get_scope(finding or Finding.from_label(get_finding_label(images)))
    check_patients_per_label(images)
    dataset = FeatureDataset(
        images,
        _load_feature_extractor(config),
        scope,
        frame_encoder=FrameEncoder(SHIPPED_ENCODER_PATH) if config.whole_frame else None,
        progress=progress,
    )
    if config.default_scope is None:  # the scope of an active model was confirmed in its training
        _check_default_scope(dataset, config)
    for label in sorted({image.label for image in images} - {OTHER_LABEL}):
        records = [record for record in dataset.records if record.image.label == label]
        if len({record.image.patient for record in records if record.summary}) < 2:
            reasons = [
                f"{record.image.path.name} ({record.rejection_reason})"
                for record in records
                if record.rejection_reason
            ]
            raise DataError(
                f"Fewer than two patients have a usable image labelled '{label}': "
                f"{format_truncated_list(reasons)}."
                + ("" if dataset.in_scope.all() else " See --sites and --light.")
            )
    return dataset


def format_out_of_scope(dataset: FeatureDataset) -> str:
    """Return each site and light mode that is out of scope, with its number of frames."""
    return ", ".join(f"{name} ({count})" for name, count in dataset.count_out_of_scope().items())


def _load_feature_extractor(config: TrainingConfig) -> FeatureExtractor:
    if config.external_backbone:
        return ExternalExtractor(config.external_backbone)
    backbone = load_backbone(config.backbone_path)
    if config.profile is Profile.PAPER and not backbone.wide:
        raise DataError(
            f"{config.backbone_path} is a narrow backbone. The paper's profile needs one from "
            "`antrum pretrain --wide`."
        )
    return ShuffleNetExtractor(backbone, config.input_size)


def _check_default_scope(dataset: FeatureDataset, config: TrainingConfig) -> None:
    """Raise DataError if the options that the user did not give exclude most labelled frames."""
    scope = dataset.scope
    records = [record for record in dataset.records if record.image.label != OTHER_LABEL]
    options = [
        (config.light is None and not scope.includes_mode(classification.mode) and "--light")
        or (config.sites is None and not scope.includes_site(classification.site) and "--sites")
        for record in records
        if (classification := record.classification)
    ]
    if (excluded_count := sum(map(bool, options))) > len(records) / 2:
        names = sorted({option for option in options if option})
        raise DataError(
            f"{excluded_count} of {len(records)} frames do not show {scope.format_description()}: "
            f"{format_out_of_scope(dataset)}. To leave them out, give "
            f"--sites {','.join(scope.sites or ['any'])} --light {scope.light or 'any'}. "
            f"To train on them too, give {' '.join(f'{name} any' for name in names)}."
        )
