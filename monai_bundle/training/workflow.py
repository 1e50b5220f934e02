"""What a bundle's train.json and evaluate.json call. Stored bundles name these functions.

MONAI's command line parses values as Python literals, so the arguments are coerced.
"""

from pathlib import Path

from pydantic import ConfigDict, NonNegativeInt, validate_call

from monai_bundle.core.private_files import create_private_file
from monai_bundle.inference.manifest import Bundle, Finding
from monai_bundle.training.config import Profile, TrainingConfig
from monai_bundle.training.data.discovery import get_finding_label, read_labelled_images
from monai_bundle.training.train import evaluate_bundle, train_bundle

_coerce_arguments = validate_call(config=ConfigDict(coerce_numbers_to_str=True))


@_coerce_arguments
def run_training(
    *,
    bundle_root: str,
    dataset_dir: str,
    output_dir: str,
    profile: Profile,
    epochs: NonNegativeInt | None,
    seed: NonNegativeInt,
    backbone: str | None,
    sites: str | list[str],
    light: str,
    whole_frame: bool,
    evaluate: bool,
    finding_name: str | None,
    finding_code: str | None,
) -> None:
    """Train on `dataset_dir`, and write a new bundle to `output_dir`, as `antrum train` does.

    Data with the label of the bundle in `bundle_root` gets that bundle's finding by default.
    """
    images = read_labelled_images(Path(dataset_dir))
    finding, label = Bundle.open(Path(bundle_root)).manifest.finding, get_finding_label(images)
    if label != finding.label or finding_name or finding_code:
        finding = Finding.from_label(label, finding_name, finding_code)
    site_list = sites if isinstance(sites, str) else ",".join(sites)
    config = TrainingConfig(
        profile, epochs, seed, backbone, site_list, light, whole_frame=whole_frame
    )
    train_bundle(images, Path(output_dir), config, finding, evaluate=evaluate)
    print(f"Wrote the bundle {output_dir}.")


@_coerce_arguments
def run_evaluation(*, bundle_root: str, dataset_dir: str, output_dir: str) -> None:
    """Write the output of `antrum evaluate --bundle --json` to evaluation.json in `output_dir`."""
    bundle = Bundle.open(Path(bundle_root))
    evaluation = evaluate_bundle(read_labelled_images(Path(dataset_dir)), bundle)
    output_path = Path(output_dir) / "evaluation.json"
    with create_private_file(output_path) as file:
        file.write(f"{evaluation.model_dump_json(indent=2)}\n".encode())
    print(f"Wrote {output_path}.")
