"""Classifying a resent instance as a duplicate, a repair or a conflict."""

from collections.abc import Callable, Collection
from concurrent.futures import BrokenExecutor
from dataclasses import dataclass
from functools import partial

from sqlalchemy import exists, select
from sqlalchemy.orm import Session

from monai_bundle.core.errors import ResourceError
from plugin.core.events import EventType
from plugin.core.identity import has_same_identity, is_correction
from plugin.database.audit_chain import record_event
from plugin.database.engine import run_after_commit
from plugin.database.tables import CURRENT_STATES, Image, ImageState, StudyState, get_utc_now
from plugin.pipeline import admission, corrections, holds, resolution, retries
from plugin.pipeline.fingerprinting import MAX_CRASHES
from plugin.runtime import jobs
from plugin.runtime.polling_loop import PollingLoop
from plugin.runtime.progress_monitor import ProgressMonitor
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation


@dataclass(frozen=True)
class _PixelComparison:
    """The result of comparing an image with the current images of its UID. The sets hold IDs."""

    decodes: bool
    equal: set[int]
    without_pixels: set[int]
    """Their files are missing, damaged or undecodable."""


class DeduplicationStage:
    """Compares each resent instance with its earlier versions. Calls `on_compared` after each."""

    def __init__(
        self, installation: Installation, workers: WorkerPool, on_compared: Callable[[], None]
    ) -> None:
        self._installation = installation
        self._workers = workers
        self._on_compared = on_compared
        self._job_running = False
        timeout = installation.settings.scoring.timeout_seconds
        self._monitor = ProgressMonitor(timeout, lambda: self._job_running)
        self.loop = PollingLoop("comparing", self._run_step, self._monitor)

    def _run_step(self) -> float | None:
        with self._installation.database.begin_read() as session:
            query = select(Image).where(
                Image.state == ImageState.COMPARING, retries.build_image_due_condition()
            )
            new = session.scalar(query.order_by(Image.backfilled, Image.id).limit(1))
            if new is None:
                self._monitor.record_idle(partial(_is_any_comparing, session))
                return None
            others = _get_current_versions(session, new)
            readable_ids = {image.id for image in others if image.readable}
        if new.crash_count:  # a worker that dies while it starts is not this image's fault
            self._workers.submit(jobs.hash_pixels, None).result()
        outcome: _PixelComparison | Exception
        self._job_running = True
        try:
            outcome = self._compare_pixels(new, others, readable_ids)
        except (BrokenExecutor, ResourceError, jobs.ScoringError) as error:
            outcome = error
        finally:
            self._job_running = False

        with self._installation.database.begin_write() as session:
            new = session.get_one(Image, new.id)
            current = _get_current_versions(session, new)
            unchanged = [(i.id, i.file) for i in current] == [(i.id, i.file) for i in others]
            if new.state is not ImageState.COMPARING or not unchanged:
                return 0
            if isinstance(outcome, ResourceError):
                retries.defer_image(session, new, str(outcome))
                self._monitor.record_failure(new.id)
                return 0
            if isinstance(outcome, Exception):
                new.crash_count += 1
                if new.crash_count < MAX_CRASHES:
                    return 0
                outcome = _PixelComparison(decodes=False, equal=set(), without_pixels=set())
            retries.clear_retries(session, new)
            self._apply_comparison(session, new, current, outcome)
            resolution.settle_holds(session, [new.study])
        self._monitor.record_success()
        self._on_compared()
        return 0

    def _compare_pixels(
        self, new: Image, others: list[Image], readable_ids: set[int]
    ) -> _PixelComparison:
        """A file that is known to be unreadable is not decoded: it may crash or hang a worker."""
        file = self._installation.get_image_file(new)
        assert file
        equal = {other.id for other in others if other.sha256 == new.sha256}
        digest = (
            None if equal - readable_ids else self._workers.submit(jobs.hash_pixels, file).result()
        )
        without_pixels = set()
        for other in others:
            other_file = (
                self._installation.get_image_file(other) if other.id in readable_ids else None
            )
            other_digest = self._workers.submit(jobs.hash_pixels, other_file).result()
            if other_digest is None:
                without_pixels.add(other.id)
                if digest and other.pixel_digest:
                    fingerprint = self._workers.submit(jobs.fingerprint_file, file).result()
                    if fingerprint and fingerprint.digest == other.pixel_digest:
                        equal.add(other.id)
            elif other_digest == digest:
                equal.add(other.id)
        return _PixelComparison(digest is not None, equal, without_pixels)

    def _apply_comparison(
        self, session: Session, new: Image, others: list[Image], comparison: _PixelComparison
    ) -> None:
        if original := _find_original(new, others, comparison):
            return self._record_duplicate(session, new, original, comparison)
        admission.admit_image(session, new, self._installation.settings)
        record_event(
            session, EventType.IMAGE_ADMITTED, new.study, instance_uid=new.uid, sha256=new.sha256
        )
        for other in others:
            if StudyState.WITHDRAWN in (other.study.state, new.study.state):
                continue
            attribute_sets = (
                other.study.patient_study_attributes,
                new.study.patient_study_attributes,
            )
            if other.id not in comparison.equal:
                holds.hold_images(session, other, new, "one instance UID with different pixels")
            elif not (has_same_identity(*attribute_sets) or is_correction(*attribute_sets)):
                holds.hold_copy(session, other, new)
        return None

    def _record_duplicate(
        self, session: Session, new: Image, original: Image, comparison: _PixelComparison
    ) -> None:
        study = new.study
        new.state, new.original_id = ImageState.DUPLICATE, original.id
        details = {"instance_uid": new.uid, "sha256": new.sha256}
        record_event(session, EventType.IMAGE_REPEATED, study, principal=new.sender, **details)
        is_equal = original.id in comparison.equal
        if original.id in comparison.without_pixels and (is_equal or comparison.decodes):
            for column in ("file", "sha256", "size", "frame_count", "rows", "columns", "class_uid"):
                resent_value, original_value = getattr(new, column), getattr(original, column)
                setattr(original, column, resent_value)
                setattr(new, column, original_value)
            original.received_at = get_utc_now()
            record_event(session, EventType.IMAGE_REPLACED, study, principal=new.sender, **details)
        if is_equal and new.file:  # any other file stays, because it could not be compared
            run_after_commit(session, partial(self._installation.spool.remove_file, new.file))
            new.file = None
        due_at = admission.get_inactivity_deadline(self._installation.settings)
        corrections.refresh_study_attributes(session, study, new.sender, due_at)
        holds.record_arrival(session, study, original)
        admission.repair_study(self._installation, session, original, new)


def _find_original(new: Image, others: list[Image], comparison: _PixelComparison) -> Image | None:
    """Return the image of its own study that `new` repeats or repairs, if there is one."""
    same_study = [other for other in others if other.study is new.study]
    equal = [image for image in same_study if image.id in comparison.equal]
    unknown = [
        i for i in same_study if i.id in comparison.without_pixels and i.pixel_digest is None
    ]
    return next(iter(equal or unknown or ([] if comparison.decodes else same_study)), None)


def _get_current_versions(session: Session, image: Image) -> list[Image]:
    query = select(Image).where(Image.uid == image.uid, Image.state.in_(CURRENT_STATES))
    return list(session.scalars(query.order_by(Image.id)))


def _is_any_comparing(session: Session, image_ids: Collection[int]) -> bool:
    comparing = exists().where(Image.id.in_(image_ids), Image.state == ImageState.COMPARING)
    return bool(session.scalar(select(comparing)))
