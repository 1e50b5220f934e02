"""A bundle's manifest. Reading it imports neither torch nor MONAI, and runs no bundle code."""

import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Final, Literal, Self, get_args

from pydantic import Field, ValidationError, field_validator

from monai_bundle.core.anatomy import Site
from monai_bundle.core.constants import ATROPHY_LABEL
from monai_bundle.core.errors import BundleError, DataError
from monai_bundle.core.stored_schema import StoredSchema
from monai_bundle.inference.decisions import DecisionConfig
from monai_bundle.inference.evidence import (
    CARD_PATH,
    AttachedTests,
    EvidenceLevel,
    Performance,
    read_attached_tests,
)
from monai_bundle.inference.scope import STOMACH_IN_WHITE_LIGHT, Scope

BundleFormat = Literal[1, 2]
CURRENT_FORMAT: Final = 2

# Paths relative to a bundle's root.
METADATA_PATH = "configs/metadata.json"
CONFIG_PATH = "configs/inference.json"
FRAME_CLASSIFIER_PATH = "models/frame_classifier.onnx"
TRAINING_FRAMES_PATH = "models/training_frames.txt"
CARD_FRAMES_PATH = "docs/heat_maps.png"
"""The model card's optional image of training frames, which is patient data."""

CHECKSUM_KEY = "checksum"
"""In a stored manifest, it binds the evidence to the thresholds, the scope and the weights."""

PRIVATE_SCHEME = "99ANTRUM"

_RENAMED_KEYS = {
    "validated": "cross_validated",
    "not_validated_because": "cross_validation_failures",
}
"""From bundle format 1 to the current one."""
_CARD_HASH = re.compile(rb"`([0-9a-f]{64})`")
_ATROPHY_CODE = "SCT:84568007"
_ATROPHY_NAME = re.compile(r"(chronic[-_ ]|gastric[-_ ])?atroph(ic|y)([-_ ]gastritis)?", re.I)


class Finding(StoredSchema, frozen=True):
    """What a bundle detects: its training label, display name and coded concept."""

    label: str
    name: str
    code: str
    scheme: str

    @classmethod
    def from_label(cls, label: str, name: str | None = None, code: str | None = None) -> Self:
        """Return the finding for `label`. Raises DataError for an invalid `name` or `code`.

        `code` is SCHEME:VALUE or a SNOMED CT number. By default it is derived from the name.
        """
        # The SNOMED CT code denotes this name only, so a renamed finding does not inherit it.
        if (
            label == ATROPHY_LABEL
            and (name or "atrophic gastritis").casefold() == "atrophic gastritis"
        ):
            name, code = "Atrophic gastritis", code or _ATROPHY_CODE
        name = (name or label[0].upper() + label[1:]).strip()
        if not re.fullmatch(r"[^\\\x00-\x1f]{1,64}", name):
            raise DataError(
                f"The finding's name {name!r} must have 1 to 64 characters and no backslash. "
                "Give another with --finding-name."
            )
        digest = hashlib.sha256(name.casefold().encode()).hexdigest()[:12].upper()
        match = re.fullmatch(
            r"(?:([\w.-]{1,16}):)?([\w.-]{1,18})", code or f"{PRIVATE_SCHEME}:{digest}", re.ASCII
        )
        if not match or not (match[1] or match[2].isdigit()):
            raise DataError(f"The finding's code {code!r} must look like SCT:84568007.")
        return cls(label=label, name=name, code=match[2], scheme=match[1] or "SCT")

    @property
    def is_atrophy(self) -> bool:
        """Whether its code, name or label means atrophic gastritis."""
        return f"{self.scheme}:{self.code}" == _ATROPHY_CODE or any(
            _ATROPHY_NAME.fullmatch(text) for text in (self.label, self.name)
        )

    @property
    def default_scope(self) -> Scope:
        """The stomach in white light for atrophy, and any frame for another finding."""
        return STOMACH_IN_WHITE_LIGHT if self.is_atrophy else Scope()


class Manifest(StoredSchema, frozen=True):
    """The value of the key `antrum` in a bundle's metadata."""

    format: BundleFormat = CURRENT_FORMAT
    finding: Finding
    profile: str
    decision_config: DecisionConfig = Field(validation_alias="rules", serialization_alias="rules")
    scope: Scope = Scope()
    checks_site: bool
    """Whether the bundle rejects the views that were labelled `other` in training."""
    demonstration: bool
    cross_validated: bool
    cross_validation_failures: tuple[str, ...]
    performance: Performance | None
    """In cross-validation."""
    site_performance: dict[Site, Performance] = Field(default_factory=dict)
    """Of each site's own result. A site without enough patients to measure it is absent."""
    measured_without_scope: bool = False
    """Whether its thresholds and metrics date from before `scope` and results by site applied."""
    files: dict[str, str]
    """The SHA-256 of each config, script and weights file, by relative path."""
    attached: AttachedTests = Field(default=AttachedTests(), exclude=True)
    """Read from the bundle's docs, and so not part of the model's hash."""

    @property
    def validated(self) -> bool:
        """Whether it has passed a test on other patients. Otherwise it is for research only."""
        return not self.demonstration and self.attached.find_failure() is None

    @property
    def validation_failures(self) -> tuple[str, ...]:
        """Why it is for research only. Empty if it is validated."""
        if self.validated:
            return ()
        return tuple(filter(None, (*self.cross_validation_failures, self.attached.find_failure())))

    @property
    def evidence_level(self) -> EvidenceLevel:
        if self.validated:
            return EvidenceLevel.EXTERNALLY_TESTED
        return EvidenceLevel.CROSS_VALIDATED if self.cross_validated else EvidenceLevel.NONE

    def remove_evidence(self, reason: str) -> Self:
        """Return a copy that is not cross-validated, because of `reason`, and has no metrics."""
        return self.model_copy(
            update={
                "cross_validated": False,
                "cross_validation_failures": (*self.cross_validation_failures, reason),
                "performance": None,
                "site_performance": {},
            }
        )

    @field_validator("files")
    @classmethod
    def _check_paths(cls, files: dict[str, str]) -> dict[str, str]:
        for name in files:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"the file {name!r} is outside the bundle")
        return files


@dataclass(frozen=True)
class Bundle:
    """A bundle directory whose files matched its manifest when it was opened."""

    root: Path
    manifest: Manifest
    hash: str
    """The SHA-256 of the metadata, which holds the hashes of the config and the weights."""

    @classmethod
    def open(cls, root: Path) -> Self:
        """Return the bundle in `root`. Raises BundleError if it is incomplete or modified."""
        metadata_path = root / METADATA_PATH
        try:
            metadata_bytes = metadata_path.read_bytes()
            stored_manifest = json.loads(metadata_bytes)["antrum"]
            if stored_manifest["format"] not in get_args(BundleFormat):
                raise BundleError(
                    f"{root} has bundle format {stored_manifest['format']}; this version of "
                    f"Antrum reads formats 1 to {CURRENT_FORMAT}."
                )
            bundle_hash = hashlib.sha256(metadata_bytes).hexdigest()
            if stored_manifest["format"] == 1:
                manifest = _read_format_1(stored_manifest)
                # It has no checksum. 0.1.0 accepted edited metadata, so the bundle still opens.
                if read_card_hash(root) not in (None, bundle_hash):
                    manifest = manifest.remove_evidence("its metadata was edited after evaluation")
            else:
                manifest = _read_format_2(stored_manifest, metadata_path)
            for name, digest in manifest.files.items():
                if compute_file_digest(root / name) != digest:
                    raise BundleError(f"{root / name} has changed since the bundle was trained.")
            manifest = manifest.model_copy(
                update={"attached": read_attached_tests(root, bundle_hash)}
            )
        except OSError as error:
            raise BundleError(
                f"{root} is not a complete bundle: {error.filename}: {error.strerror}. "
                "`antrum train` writes one."
            ) from error
        except KeyError as error:
            raise BundleError(
                f"{metadata_path} is not from `antrum train`: missing key {error}"
            ) from error
        except (TypeError, ValueError, ValidationError) as error:
            raise BundleError(f"{metadata_path} is not from `antrum train`: {error}") from error
        return cls(root.resolve(), manifest, bundle_hash)


def compute_checksum(stored_manifest: dict[str, Any]) -> str:
    """Return the value of CHECKSUM_KEY for a manifest's other keys."""
    return hashlib.sha256(json.dumps(stored_manifest, sort_keys=True).encode()).hexdigest()


def _read_format_2(values: dict[str, Any], metadata_path: Path) -> Manifest:
    checksum = values.pop(CHECKSUM_KEY)
    manifest = Manifest.from_stored(values)
    if checksum != compute_checksum(values):
        raise BundleError(
            f"The key 'antrum' of {metadata_path} was edited after training. The evidence holds "
            "only for the thresholds, scope and weights that it was measured with. Undo the edit, "
            "or train again."
        )
    return manifest


def read_card_hash(root: Path) -> str | None:
    """Return the model hash that the bundle's card was written for, or None if it has no card."""
    card_path = root / CARD_PATH
    match = card_path.exists() and _CARD_HASH.search(card_path.read_bytes())
    return match[1].decode() if match else None


def _read_format_1(values: dict[str, Any]) -> Manifest:
    """Return the manifest of a format 1 bundle, with its finding's default scope."""
    finding = Finding.from_stored(values["finding"])
    scope = finding.default_scope
    site_rules = DecisionConfig().apply_scope(scope, is_atrophy=finding.is_atrophy)
    added_rules = site_rules.model_dump(include={"result_sites", "requires_antrum"})
    added_values = {
        "scope": scope.model_dump(),
        "site_performance": {},
        "measured_without_scope": scope != Scope(),
    }
    new_keys = {*added_values, *_RENAMED_KEYS.values()}
    if unknown_keys := (values.keys() & new_keys) | (added_rules.keys() & values["rules"]):
        raise ValueError(f"unknown key {min(unknown_keys)!r}")
    renamed = {_RENAMED_KEYS.get(key, key): value for key, value in values.items()}
    try:
        return Manifest.from_stored(
            renamed | added_values | {"rules": added_rules | values["rules"]}
        )
    except ValidationError as error:
        message = str(error)
        for stored_key, key in _RENAMED_KEYS.items():
            message = message.replace(repr(key), repr(stored_key))
        raise ValueError(message) from error


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 of the file's content, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def load_manifest(root: str) -> Manifest:
    """Return the manifest of the bundle in the directory `root`."""
    return Bundle.open(Path(root)).manifest
