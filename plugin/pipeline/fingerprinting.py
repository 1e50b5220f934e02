"""Recording each image's fingerprint, by which copies are found under other UIDs.

For images that no model scores, this also records the frames' sites and light modes.
"""

from collections import defaultdict
from collections.abc import Mapping
from concurrent.futures import BrokenExecutor

from sqlalchemy import select
from sqlalchemy.orm import Session, selectinload

from monai_bundle.core.errors import ResourceError
from monai_bundle.core.results import Fingerprint
from plugin.core.identity import is_correction
from plugin.database.tables import CURRENT_STATES, Image, ImageState, Study, StudyState
from plugin.pipeline import corrections, holds, resolution, retries, sites
from plugin.registry import get_active_hash
from plugin.runtime import jobs
from plugin.runtime.polling_loop import PollingLoop
from plugin.runtime.worker_pool import WorkerPool
from plugin.storage.installation import Installation

MAX_CRASHES = 4
_BATCH_SIZE = 10


def record_fingerprints(session: Session, fingerprints: Mapping[Image, Fingerprint | None]) -> None:
    """Store the fingerprints, with None for an unreadable file, and open or settle holds."""
    new_images = [image for image in fingerprints if image.pixel_digest is None]
    for image in new_images:
        fingerprint = fingerprints[image]
        image.identifying = fingerprint is not None and fingerprint.identifying
        if fingerprint:
            image.pixel_digest = fingerprint.digest
            # A video's header may count too few frames.
            image.frame_count = max(image.frame_count, *fingerprint.frame_digests)
            image.frame_digests = {str(n): each for n, each in fingerprint.frame_digests.items()}
    corrected: dict[tuple[Study, Study], list[Image]] = defaultdict(list)
    for older, newer in dict.fromkeys(holds.find_pixel_copies(session, new_images)):
        if is_correction(
            older.study.patient_study_attributes, newer.study.patient_study_attributes
        ) and not _was_discarded_before(newer):
            corrected[older.study, newer.study].append(older)
        else:
            holds.hold_copy(session, older, newer)
    holds.hold_copies_of_withdrawn(session, new_images)
    for (_, copy), images in corrected.items():
        if current := [image for image in dict.fromkeys(images) if image.state in CURRENT_STATES]:
            corrections.move_to_corrected_copy(session, current, copy)
    changed = [*(image.study for image in fingerprints), *(study for study, _ in corrected)]
    resolution.settle_holds(session, changed)


def _was_discarded_before(image: Image) -> bool:
    """Return whether its study has had these pixels, and lost them to another."""
    return any(
        other.state is ImageState.DISCARDED and other.pixel_digest == image.pixel_digest
        for other in image.study.images
    )


class FingerprintStage:
    """For images that scoring will not reach: no model is active, or they are already scored.

    It uses one worker at a time, so that live work does not wait for it.
    """

    def __init__(self, installation: Installation, workers: WorkerPool) -> None:
        self._installation = installation
        self._workers = workers
        self.loop = PollingLoop("fingerprinting", self._run_step)

    def _run_step(self) -> float | None:
        with self._installation.database.begin_read() as session:
            states = [
                ImageState.SCORED,
                *([] if get_active_hash(session) else [ImageState.WAITING]),
            ]
            query = select(Image).where(
                Image.identifying.is_(None),
                Image.state.in_(states),
                retries.build_image_due_condition(),
            )
            query = query.options(selectinload(Image.assessment))
            images = session.scalars(query.order_by(Image.id.desc()).limit(_BATCH_SIZE)).all()
        if not images:
            return None
        outcomes = [(image, self._classify_image(image)) for image in images]
        with self._installation.database.begin_write() as session:
            fingerprints: dict[Image, Fingerprint | None] = {}
            classified_studies = set()
            for snapshot, outcome in outcomes:
                image = session.get_one(Image, snapshot.id)
                if image.file != snapshot.file:
                    continue
                if not isinstance(outcome, Exception):
                    fingerprints[image] = outcome.fingerprint if outcome else None
                    # An assessment with a scope depends on its own bundle's classifications.
                    if outcome and not (image.assessment and image.assessment.scope):
                        image.classifications = dict(outcome.classifications)
                        classified_studies.add(image.study)
                    retries.clear_retries(session, image)
                elif isinstance(outcome, ResourceError) or image.retry_count + 1 < MAX_CRASHES:
                    retries.defer_image(session, image, str(outcome))
                else:
                    fingerprints[image] = None
            record_fingerprints(session, fingerprints)
            for study in classified_studies:
                if study.state is not StudyState.RECEIVING:  # ReportStage resolves the others
                    sites.store_resolved_sites(session, study)
        return 0

    def _classify_image(self, image: Image) -> jobs.ClassifiedFile | Exception | None:
        file = self._installation.get_image_file(image)
        # An unreadable file may be one that crashes or hangs its decoder.
        if file is None or (image.state is ImageState.SCORED and not image.readable):
            return None
        try:
            return self._workers.submit(jobs.classify_file, file).result()
        except (ResourceError, jobs.ScoringError, BrokenExecutor) as error:
            return error
