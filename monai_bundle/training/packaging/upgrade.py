"""Converting a format 1 bundle to the current format, for `antrum upgrade-bundle`."""

import shutil
from pathlib import Path

from monai_bundle.core.errors import BundleError
from monai_bundle.core.private_files import create_private_file
from monai_bundle.inference.attachment import update_card
from monai_bundle.inference.evidence import AttachedTests
from monai_bundle.inference.loading import load_component
from monai_bundle.inference.manifest import (
    CARD_FRAMES_PATH,
    CARD_PATH,
    CURRENT_FORMAT,
    Bundle,
    read_card_hash,
)
from monai_bundle.inference.scope import Scope
from monai_bundle.training.packaging.writer import complete_bundle, create_directory_atomically

_STALE_CARD_WARNING = "**Research only. The evidence below does not apply, because {}.**\n\n"


def upgrade_bundle(bundle: Bundle, output_directory: Path, scope: Scope) -> Bundle:
    """Write `bundle` with `scope` in the current format to `output_directory`, and return it.

    Its weights and docs are copied, and so is its evidence where that still holds. Raises
    BundleError if `bundle` already has the current format, or `output_directory` is not empty.
    """
    if bundle.manifest.format == CURRENT_FORMAT:
        raise BundleError(f"{bundle.root} already has bundle format {CURRENT_FORMAT}.")
    manifest = bundle.manifest.model_copy(
        update={
            "format": CURRENT_FORMAT,
            "scope": scope,
            "decision_config": bundle.manifest.decision_config.apply_scope(
                scope, is_atrophy=bundle.manifest.finding.is_atrophy
            ),
            "measured_without_scope": scope != Scope(),
        }
    )
    card_hash, default_scope = read_card_hash(bundle.root), manifest.finding.default_scope
    if bundle.manifest.attached != AttachedTests():
        raise BundleError(
            f"{bundle.root} has attached tests, which would not apply to the copy's new hash. "
            "Upgrade a copy from before they were attached, and test that."
        )
    if card_hash is None:
        manifest = manifest.remove_evidence(
            "its model card, which confirms its metadata, is missing"
        )
    is_other_scope = not (
        scope.sites in (None, default_scope.sites) and scope.light in (None, default_scope.light)
    )
    if is_other_scope:
        manifest = manifest.remove_evidence(f"it was not evaluated on {scope.format_description()}")
    source_paths = [
        *(bundle.root / name for name in manifest.files if Path(name).parent == Path("models")),
        *filter(Path.is_file, bundle.root.glob("docs/**")),
    ]
    with create_directory_atomically(output_directory) as root:
        for source_path in source_paths:
            _copy_file(bundle.root, root, source_path.relative_to(bundle.root))
        new_hash = complete_bundle(root, load_component(bundle, "torch_network"), manifest).hash
        if card_hash:
            card = (root / CARD_PATH).read_text("utf-8").replace(card_hash, new_hash)
            if bundle.hash != card_hash or is_other_scope:
                card = _STALE_CARD_WARNING.format(manifest.cross_validation_failures[-1]) + card
            (root / CARD_PATH).write_text(card, "utf-8")
            update_card(root)
    return Bundle.open(output_directory)


def _copy_file(source_root: Path, target_root: Path, relative_path: Path) -> None:
    source_path, target_path = source_root / relative_path, target_root / relative_path
    target_path.parent.mkdir(parents=True, exist_ok=True)
    if relative_path == Path(CARD_FRAMES_PATH):
        with create_private_file(target_path) as file:
            file.write(source_path.read_bytes())
    else:
        shutil.copyfile(source_path, target_path)
