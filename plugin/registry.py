"""Stored models and their activation. Every model is kept, so that any report can be explained."""

import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from sqlalchemy import select, update
from sqlalchemy.orm import Session

from monai_bundle.core.constants import ATROPHY_LABEL
from monai_bundle.core.errors import BundleError
from monai_bundle.inference.attachment import attach_tests
from monai_bundle.inference.evidence import AttachedTest, list_test_files, read_attached_tests
from monai_bundle.inference.manifest import CARD_FRAMES_PATH, Bundle, Finding, Manifest
from plugin.core.errors import ApplicationError, ConflictError
from plugin.core.events import SERVICE, EventType, Principal
from plugin.database.audit_chain import record_event
from plugin.database.status import update_status
from plugin.database.tables import Activation, Image, StoredModel, Study, StudyState, get_utc_now
from plugin.storage.installation import Installation
from plugin.storage.spool import fsync_path

BUNDLE_ENTRIES = ("configs", "models", "scripts", "docs", "LICENSE")

_LATEST_ACTIVATION = select(Activation).order_by(Activation.id.desc()).limit(1)


@dataclass(frozen=True)
class ActivationState:
    """The active model, and the one that a rollback would restore. None means no model."""

    activation_id: int
    """The latest activation, or 0 if there has been none."""
    active_hash: str | None
    can_roll_back: bool
    previous_hash: str | None


def get_bundle(installation: Installation, model_hash: str) -> Bundle:
    """Return the stored bundle with `model_hash`, or raise BundleError. The result is cached."""
    root = installation.models_directory / model_hash
    return _open_bundle(root, frozenset(path.name for path in list_test_files(root)))


def find_manifest(installation: Installation, model_hash: str) -> Manifest | None:
    """Return the stored model's manifest, or None if its files are missing or damaged."""
    try:
        return get_bundle(installation, model_hash).manifest
    except BundleError:
        return None


def get_active_hash(session: Session) -> str | None:
    """Return the active model's hash, or None if no model is active."""
    latest = session.scalar(_LATEST_ACTIVATION)
    return latest.model_hash if latest else None


def get_active_bundle(installation: Installation, session: Session) -> Bundle | None:
    """Return the active model's bundle, or None if no model is active."""
    model_hash = get_active_hash(session)
    return get_bundle(installation, model_hash) if model_hash else None


def get_current_finding(installation: Installation, session: Session) -> Finding:
    """Return the finding that reviewers annotate: the active model's, or else atrophy."""
    bundle = get_active_bundle(installation, session)
    return bundle.manifest.finding if bundle else Finding.from_label(ATROPHY_LABEL)


def list_models(session: Session) -> list[StoredModel]:
    """Return the stored models, oldest first."""
    return list(session.scalars(select(StoredModel).order_by(StoredModel.id)))


def find_model(installation: Installation, name: str) -> Bundle:
    """Return the bundle whose model ID is `name`, or whose hash starts with it.

    A hash prefix needs at least 6 characters. Raises ApplicationError unless exactly one model
    matches.
    """
    with installation.database.begin_read() as session:
        matches = [
            model
            for model in list_models(session)
            if name == str(model.id) or (len(name) >= 6 and model.hash.startswith(name))
        ]
    if len(matches) != 1:
        raise ApplicationError(
            f"{name} is not the number or the hash of a model in `antrum model list`."
        )
    return get_bundle(installation, matches[0].hash)


def reject_demonstration(bundle: Bundle) -> None:
    """Raise ApplicationError if `bundle` is a demonstration model."""
    if bundle.manifest.demonstration:
        raise ApplicationError(
            f"{bundle.root} is a demonstration model, and must not report on patients. "
            "Train one with `antrum train`."
        )


def add_model(
    installation: Installation, bundle: Bundle, origin: str, principal: Principal
) -> StoredModel:
    """Copy the bundle into data_dir, and return its row. It is not activated.

    The training frames of its model card are not copied. A stored model gains the tests that have
    since been attached to `bundle`.
    """
    new_tests = copy_bundle(
        bundle.root,
        installation.models_directory / bundle.hash,
        exclude=[bundle.root / CARD_FRAMES_PATH],
    )
    with installation.database.begin_write() as session:
        model = session.scalar(select(StoredModel).where(StoredModel.hash == bundle.hash))
        if model is None:
            session.add(model := StoredModel(hash=bundle.hash, origin=origin))
            record_event(
                session,
                EventType.MODEL_ADDED,
                principal=principal,
                model=bundle.hash,
                origin=origin,
            )
        for test in new_tests:
            record_event(
                session,
                EventType.MODEL_TESTED,
                principal=principal,
                model=bundle.hash,
                test=test.id,
                passed=test.passed,
            )
    return model


def copy_bundle(
    source: Path, target: Path, *, exclude: Collection[Path] = ()
) -> Sequence[AttachedTest]:
    """Copy a bundle atomically and durably, with owner-only permissions. Return the tests added.

    An intact `target` is kept, and gains the attached tests of `source`. A damaged one is replaced.
    The paths in `exclude` are not read.
    Raises BundleError, and leaves `target` unchanged, unless the copy's hash is `target.name`.
    """
    if is_intact_bundle(target):
        return attach_tests(target, read_attached_tests(source, target.name).tests)

    def list_ignored(directory: str, names: list[str]) -> list[str]:
        return [name for name in names if Path(directory, name) in exclude or name == "__pycache__"]

    target.parent.mkdir(0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".draft-", dir=target.parent) as temporary_directory:
        staging_directory = Path(temporary_directory) / "bundle"
        staging_directory.mkdir()
        for entry in (source / name for name in BUNDLE_ENTRIES if source / name not in exclude):
            if entry.is_dir():
                shutil.copytree(entry, staging_directory / entry.name, ignore=list_ignored)
            elif entry.exists():
                shutil.copyfile(entry, staging_directory / entry.name)
        for path in (staging_directory, *staging_directory.rglob("*")):
            path.chmod(0o700 if path.is_dir() else 0o600)
            fsync_path(path)
        if not is_intact_bundle(staging_directory, target.name):
            raise BundleError(f"{source} is not an intact bundle with the hash {target.name}.")
        try:
            if target.exists() and not is_intact_bundle(target):
                target.replace(Path(temporary_directory) / "damaged")
            staging_directory.replace(target)
        except OSError:
            if not is_intact_bundle(target):  # else another service copied it first
                raise
    fsync_path(target.parent)
    return read_attached_tests(target, target.name).tests


def get_activation_state(session: Session) -> ActivationState:
    """Return the active model, and what a rollback would restore."""
    latest = session.scalar(_LATEST_ACTIVATION) or Activation(id=0)
    return ActivationState(
        activation_id=latest.id,
        active_hash=latest.model_hash,
        can_roll_back=latest.previous_id is not None or latest.model_hash is not None,
        previous_hash=_get_previous_activation(session, latest).model_hash,
    )


def activate_model(
    installation: Installation,
    bundle: Bundle,
    principal: Principal,
    expected_activation_id: int | None = None,
) -> None:
    """Activate a stored bundle. Raises ApplicationError if it is active or a demonstration."""
    reject_demonstration(bundle)
    with installation.database.begin_write() as session:
        if _get_expected_state(session, expected_activation_id).active_hash == bundle.hash:
            raise ApplicationError(f"{bundle.hash[:12]} is already active.")
        latest = session.scalar(_LATEST_ACTIVATION)
        activation = Activation(
            model_hash=bundle.hash,
            configured_hash=latest and latest.configured_hash,
            previous_id=latest and latest.id,
        )
        _record_activation(session, activation, EventType.MODEL_ACTIVATED, principal)


def roll_back_activation(
    installation: Installation, principal: Principal, expected_activation_id: int | None = None
) -> Bundle | None:
    """Undo the last activation that has not been undone, and return the bundle now active."""
    with installation.database.begin_write() as session:
        if not _get_expected_state(session, expected_activation_id).can_roll_back:
            raise ApplicationError("There is no activation to undo.")
        latest = session.scalars(_LATEST_ACTIVATION).one()
        previous = _get_previous_activation(session, latest)
        bundle = get_bundle(installation, previous.model_hash) if previous.model_hash else None
        if bundle:
            reject_demonstration(bundle)
        activation = Activation(
            model_hash=previous.model_hash,
            configured_hash=latest.configured_hash,
            previous_id=previous.previous_id,
        )
        _record_activation(session, activation, EventType.MODEL_ROLLED_BACK, principal)
    return bundle


def select_startup_bundle(
    installation: Installation, session: Session, configured: Bundle | None
) -> Bundle | None:
    """Return the bundle to activate at startup, given the `bundle` setting `configured`.

    A change to the setting is an activation. A restart with the same setting is not.
    """
    latest = session.scalar(_LATEST_ACTIVATION) or Activation()
    if configured and configured.hash != latest.configured_hash:
        return configured
    # Removing the setting deactivates its own model, but not one that was activated since.
    if configured is None and latest.model_hash == latest.configured_hash:
        return None
    return get_active_bundle(installation, session)


def apply_configured_bundle(installation: Installation, configured: Bundle | None) -> None:
    """Store `configured`, and activate the bundle that `select_startup_bundle` returns."""
    if configured:
        add_model(installation, configured, f"settings: {configured.root}", SERVICE)
    with installation.database.begin_write() as session:
        latest = session.scalar(_LATEST_ACTIVATION) or Activation()
        selected = select_startup_bundle(installation, session, configured)
        model_hash = selected.hash if selected else None
        configured_hash = configured.hash if configured else None
        if model_hash == latest.model_hash:
            latest.configured_hash = configured_hash
        else:
            activation = Activation(
                model_hash=model_hash, configured_hash=configured_hash, previous_id=latest.id
            )
            _record_activation(session, activation, EventType.MODEL_ACTIVATED, SERVICE)


def _get_previous_activation(session: Session, activation: Activation) -> Activation:
    """Return the activation that undoing `activation` restores, which may have no model."""
    return session.get(Activation, activation.previous_id or 0) or Activation()


def _get_expected_state(session: Session, expected_activation_id: int | None) -> ActivationState:
    """Return the state. Raise ConflictError if `expected_activation_id` is given and outdated."""
    state = get_activation_state(session)
    if expected_activation_id not in (None, state.activation_id):
        raise ConflictError("The active model has changed in the meantime, so nothing was done.")
    return state


def _record_activation(
    session: Session, activation: Activation, event_type: EventType, principal: Principal
) -> None:
    """Add `activation`, and requeue the studies that were collected without a model."""
    session.add(activation)
    record_event(session, event_type, principal=principal, model=activation.model_hash)
    if activation.model_hash is None:
        return
    # Collected studies are scored at backfill priority. Their results are not sent, because they
    # are old, and probably the model's own training data. The exception is a study with an earlier
    # result, which the new one has to replace.
    collected_studies = select(Study).where(Study.state == StudyState.COLLECTED)
    is_collected = Image.study_id.in_(collected_studies.with_only_columns(Study.id))
    session.execute(update(Image).where(is_collected).values(backfilled=True))
    for study in session.scalars(collected_studies).all():
        study.send_next_report = any(report.queued for report in study.reports)
        update_status(session, study)
        study.reopen(get_utc_now())
        record_event(session, EventType.STUDY_REQUEUED, study, reason="there is a model now")


def is_intact_bundle(root: Path, expected_hash: str | None = None) -> bool:
    """Return whether the bundle in `root` has `expected_hash`, by default its directory name."""
    try:
        return Bundle.open(root).hash == (expected_hash or root.name)
    except BundleError:
        return False


@lru_cache(64)
def _open_bundle(root: Path, test_file_names: frozenset[str]) -> Bundle:
    """`test_file_names` is part of the cache's key, because tests are attached at any time."""
    return Bundle.open(root)
