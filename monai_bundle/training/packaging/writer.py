"""Writing a MONAI bundle in the current format."""

import json
import platform
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from monai.data import save_net_with_metadata
from monai.networks import convert_to_torchscript

from monai_bundle.core.constants import REGION_SIZE
from monai_bundle.core.errors import BundleError
from monai_bundle.inference.external_backbone import ExternalExtractor
from monai_bundle.inference.frame_classifier import SHIPPED_CLASSIFIER_PATH
from monai_bundle.inference.frame_encoder import SHIPPED_ENCODER_PATH
from monai_bundle.inference.graphs import export_feature_extractor, export_head
from monai_bundle.inference.loading import PACKAGE_DIRECTORY, NetworkParameters
from monai_bundle.inference.manifest import (
    CHECKSUM_KEY,
    CONFIG_PATH,
    FRAME_CLASSIFIER_PATH,
    METADATA_PATH,
    TRAINING_FRAMES_PATH,
    Bundle,
    Manifest,
    compute_checksum,
    compute_file_digest,
)
from monai_bundle.inference.network import Network, ShuffleNetExtractor
from monai_bundle.inference.out_of_distribution import save_filter
from monai_bundle.inference.scope import ANY
from monai_bundle.training.data.provenance import list_provenance_keys
from monai_bundle.training.estimators.model import FittedModel
from monai_bundle.training.packaging.scripts import (
    get_package_versions,
    rename_modules,
    write_scripts,
)

_TRAINING_CONFIG_PATH = "configs/train.json"
_TORCHSCRIPT_PATH = "models/model.ts"
_STATIC_FILES = ("LICENSE", "configs/metadata_schema.json", "configs/evaluate.json")
# `monai.bundle.load` builds `network_def` from train.json by default.
_NETWORK_IDS = (
    "imports",
    "bundle_root",
    "initialize",
    *NetworkParameters.model_fields,
    "shufflenet_def",
    "external_backbone_def",
    "network_def",
)


@contextmanager
def create_directory_atomically(output_directory: Path) -> Iterator[Path]:
    """Yield a temporary path to create, which is renamed to `output_directory` on success.

    Raises BundleError if `output_directory` exists and is not an empty directory.
    """
    if output_directory.exists() and (
        output_directory.is_file() or any(output_directory.iterdir())
    ):
        raise BundleError(
            f"{output_directory} already exists. Choose another directory, or remove it first."
        )
    output_directory.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=output_directory.parent) as parent:
        staging_directory = Path(parent) / "bundle"
        yield staging_directory
        staging_directory.replace(output_directory)


def write_bundle(root: Path, model: FittedModel, manifest: Manifest) -> Bundle:
    """Write everything except the card, and return the bundle. `manifest.files` is replaced."""
    (root / "models").mkdir(parents=True)
    network = model.build_network()
    torch.save(network.state_dict(), root / "models/model.pt")
    graphs = *export_feature_extractor(network.features), export_head(network)
    for name, graph in zip(("normalising", "early", "late", "head"), graphs, strict=True):
        (root / f"models/{name}.onnx").write_bytes(graph)
    save_filter(model.distribution_filter, root / "models/gate.safetensors")
    provenance_keys = list_provenance_keys(model.dataset.records)
    (root / TRAINING_FRAMES_PATH).write_text("\n".join(provenance_keys) + "\n")
    return complete_bundle(root, network, manifest)


def complete_bundle(root: Path, network: Network, manifest: Manifest) -> Bundle:
    """Add the configs, scripts and shipped networks to the trained weights in `root`."""
    parameters = _get_network_parameters(network)
    (root / "configs").mkdir()
    for name in _STATIC_FILES:
        shutil.copyfile(PACKAGE_DIRECTORY / name, root / name)
    shutil.copyfile(SHIPPED_CLASSIFIER_PATH, root / FRAME_CLASSIFIER_PATH)
    if network.whole_frame:
        shutil.copyfile(SHIPPED_ENCODER_PATH, root / "models/frame_encoder.onnx")
    write_scripts(root)
    _write_configs(root, parameters, manifest)

    paths = (path for name in ("configs", "models", "scripts") for path in (root / name).rglob("*"))
    file_digests = {
        path.relative_to(root).as_posix(): compute_file_digest(path)
        for path in sorted(paths)
        if path.is_file()
    }
    stored_manifest = manifest.model_copy(update={"files": file_digests}).model_dump(mode="json")
    metadata: dict[str, Any] = _read_template(METADATA_PATH) | {
        "task": f"Finding in gastroscopy images: {manifest.finding.name}",
        "python_version": platform.python_version(),
        "monai_version": version("monai"),
        "pytorch_version": version("torch"),
        "numpy_version": version("numpy"),
        **get_package_versions(parameters),
        "antrum_version": version("antrum"),
        "antrum": stored_manifest | {CHECKSUM_KEY: compute_checksum(stored_manifest)},
    }
    output_format = metadata["network_data_format"]["outputs"]["pred"]
    output_format["num_channels"] = 1 + network.features.channel_count
    _write_json(root / METADATA_PATH, metadata)
    # It has no digest, because MONAI's ckpt_export overwrites it and Antrum never loads it.
    _write_torchscript(root, network, metadata)
    return Bundle.open(root)


def _write_configs(root: Path, parameters: NetworkParameters, manifest: Manifest) -> None:
    inference_config = _read_template(CONFIG_PATH) | parameters.model_dump()
    _write_json(root / CONFIG_PATH, inference_config)
    training_options = {
        "profile": manifest.profile,
        "sites": ",".join(manifest.scope.sites or [ANY]),
        "light": manifest.scope.light or ANY,
    }
    _write_json(
        root / _TRAINING_CONFIG_PATH,
        {config_id: inference_config[config_id] for config_id in _NETWORK_IDS}
        | _read_template(_TRAINING_CONFIG_PATH)
        | training_options,
    )


def _write_torchscript(root: Path, network: Network, metadata: dict[str, Any]) -> None:
    with warnings.catch_warnings(action="ignore"):
        module = convert_to_torchscript(
            network,
            inputs=[torch.zeros(2, 3, REGION_SIZE, REGION_SIZE)],
            use_trace=isinstance(network.features, ExternalExtractor),  # few of those compile
        )
        save_net_with_metadata(
            module,
            str(root / _TORCHSCRIPT_PATH),
            include_config_vals=False,
            meta_values=metadata,
            more_extra_files={"inference.json": (root / CONFIG_PATH).read_bytes()},
        )


def _get_network_parameters(network: Network) -> NetworkParameters:
    extractor = network.features
    return NetworkParameters(
        input_size=extractor.input_size,
        wide=isinstance(extractor, ShuffleNetExtractor) and extractor.backbone.wide,
        whole_frame=network.whole_frame,
        external_backbone=extractor.name if isinstance(extractor, ExternalExtractor) else None,
    )


def _read_template(name: str) -> dict[str, Any]:
    template: dict[str, Any] = json.loads(rename_modules((PACKAGE_DIRECTORY / name).read_text()))
    return template


def _write_json(path: Path, values: dict[str, Any]) -> None:
    path.write_text(json.dumps(values, indent=2) + "\n")
