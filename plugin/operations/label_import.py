"""Joining a label sheet to stored studies as pathology: first a plan, then its execution."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import batched
from typing import NamedTuple

from sqlalchemy import select
from sqlalchemy.orm import Session

from dicom_listener.undecoded_text import decode_text
from monai_bundle.inference.manifest import Finding, compute_file_digest
from monai_bundle.training.data.identifiers import IdentifierIndex, strip_leading_zeros
from monai_bundle.training.data.label_sheet import (
    LabelSheetConfig,
    SheetEntry,
    format_listing,
    read_label_sheet,
)
from monai_bundle.training.data.labelled_image import normalise_text
from plugin.core.annotations import StudyAnnotation
from plugin.core.errors import ApplicationError, ConflictError
from plugin.core.events import Principal
from plugin.core.identity import has_real_id
from plugin.core.pathology import PATHOLOGY_REVIEWER
from plugin.core.spellings import join_words
from plugin.core.text import normalise_date, split_words
from plugin.database.tables import SearchTerm, Study, StudyState
from plugin.operations.pathology_sheet import PathologyColumns, read_date, read_results
from plugin.registry import get_current_finding
from plugin.review import consensus
from plugin.review.pathology import find_conflict, save_pathology
from plugin.review.reviews import get_annotation
from plugin.storage.installation import Installation

_QUERY_BATCH_SIZE = 500
_WRITE_BATCH_SIZE = 50  # so that ingestion never waits long for the write lock


class RowStatus(StrEnum):
    """What an import does with a row, as it is printed."""

    NEW = "New pathology"
    CHANGED = "Replaces an earlier import"
    UNCHANGED = "Already imported"
    REPEATED = "Left out, repeats another row"
    NO_DATE = "Left out, no date"
    NO_STUDY = "Left out, matches no stored gastroscopy"
    AMBIGUOUS = "Left out, matches several studies"
    OTHER_PATIENT = "Left out, the study has another patient ID"
    PLACEHOLDER = "Left out, the patient ID is a placeholder"
    ROWS_DISAGREE = "Left out, rows for one study disagree"
    HELD = "Left out, the study is held"
    WITHDRAWN = "Left out, the study is withdrawn"
    CONTRADICTION = "Left out, its results contradict each other"
    CONFLICT = "Left out, a clinician entered another result"


class _SheetResult(NamedTuple):
    entry: SheetEntry
    date: str
    fields: dict[str, object]


class _Decision(NamedTuple):
    status: RowStatus
    pathology: StudyAnnotation
    detail: str | None = None


class PlannedChange(NamedTuple):
    """The pathology for one study, and the state of the study that it was matched to."""

    result: _SheetResult
    study_id: int
    content_revision: int
    decision: _Decision


@dataclass
class ImportPlan:
    """What an import would do."""

    finding: Finding
    sheet_hash: str
    value_report: list[str]
    changes: list[PlannedChange] = field(default_factory=list)
    rows: dict[RowStatus, list[str]] = field(default_factory=lambda: defaultdict(list))
    """A description of each labelled row."""
    signed_count: int = 0

    def add_row(self, status: RowStatus, entry: SheetEntry, detail: str | None = None) -> None:
        self.rows[status].append(f"{entry} [{detail}]" if detail else str(entry))

    def describe_rows(self) -> list[str]:
        """Return the lines to print before the user confirms."""
        lines = [*self.value_report, f"They are imported as histology of: {self.finding.name}."]
        lines += (format_listing(each, self.rows[each]) for each in RowStatus if each in self.rows)
        if self.signed_count:
            lines.append(f"Signed studies among them: {self.signed_count}. Their reports stand.")
        return lines


def plan_import(
    installation: Installation, config: LabelSheetConfig, columns: PathologyColumns
) -> ImportPlan:
    """Return what importing the sheet would do. It changes nothing."""
    if columns.date and config.patient_column not in (None, config.id_column):
        raise ApplicationError(
            "With --date-column, --id-column names the patient IDs. Leave out --patient-column."
        )
    if columns.date_format and not columns.date:
        raise ApplicationError("--date-format needs --date-column.")
    sheet = read_label_sheet(config, columns.names)
    results = [
        _SheetResult(
            entry,
            read_date(entry.row, columns.date, columns.date_format) if columns.date else "",
            read_results(entry, config, columns),
        )
        for entry in sheet.entries
        if entry.is_labelled
    ]
    keyword = "PatientID" if columns.date else "AccessionNumber"
    with installation.database.begin_read() as session:
        finding = get_current_finding(installation, session)
        plan = ImportPlan(finding, compute_file_digest(config.path), sheet.describe_values())
        sheet_ids = {entry.key for entry in sheet.entries}
        index = IdentifierIndex(_find_candidates(session, sheet_ids, keyword), sheet_ids)
        results_by_study = defaultdict(list)
        for result in results:
            studies = [study for each in index.find_matches(result.entry.key) for study in each]
            match = _select_study(studies, result, config, by_date=bool(columns.date))
            if isinstance(match, RowStatus):
                plan.add_row(match, result.entry)
            else:
                results_by_study[match].append(result)
        for study, study_results in results_by_study.items():
            _plan_study(session, plan, study, study_results)
    return plan


def apply_import(installation: Installation, plan: ImportPlan, principal: Principal) -> list[str]:
    """Store the plan's changes. Return the rows left out because their study has changed since."""
    outdated_rows = []
    for changes in batched(plan.changes, _WRITE_BATCH_SIZE, strict=False):
        with installation.database.begin_write() as session:
            if get_current_finding(installation, session).label != plan.finding.label:
                raise ConflictError("The active model now looks for another finding.")
            for result, study_id, content_revision, decision in changes:
                study = session.get(Study, study_id)
                if (
                    study is None
                    or study.content_revision != content_revision
                    or _decide_change(session, study, plan.finding, result) != decision
                ):
                    outdated_rows.append(str(result.entry))
                    continue
                save_pathology(
                    session,
                    study,
                    plan.finding.label,
                    decision.pathology,
                    principal,
                    plan.sheet_hash,
                )
    return outdated_rows


def _find_candidates(
    session: Session, sheet_ids: Iterable[str], keyword: str
) -> Iterator[tuple[str, Study]]:
    """Yield each study that has one of `sheet_ids` as a search term, with its value of `keyword`.

    The search index has every accession number and patient ID, also without leading zeros.
    """
    terms = {join_words(tuple(split_words(sheet_id))) for sheet_id in sheet_ids}
    studies: set[Study] = set()
    for batch in batched(terms, _QUERY_BATCH_SIZE, strict=False):
        study_ids = select(SearchTerm.study_id).where(SearchTerm.term.in_(batch))
        studies.update(session.scalars(select(Study).where(Study.id.in_(study_ids))))
    return ((_get_identifier(study, keyword), study) for study in studies)


def _get_identifier(study: Study, keyword: str) -> str:
    return normalise_text(decode_text(study.patient_study_attributes[keyword]))


def _select_study(
    studies: Sequence[Study], result: _SheetResult, config: LabelSheetConfig, *, by_date: bool
) -> Study | RowStatus:
    """Return the one gastroscopy among `studies` that the row refers to, or why there is none."""
    if by_date and not result.date:
        return RowStatus.NO_DATE
    studies = [
        study
        for study in studies
        if study.state is not StudyState.SKIPPED
        and (
            not by_date
            or normalise_date(study.patient_study_attributes["StudyDate"]) == result.date
        )
    ]
    current = [study for study in studies if study.state is not StudyState.WITHDRAWN]
    if any(study.held for study in current):
        return RowStatus.HELD
    if not current:
        return RowStatus.WITHDRAWN if studies else RowStatus.NO_STUDY
    if config.patient_column:
        patient = normalise_text(result.entry.row.get_identifier(config.patient_column))
        current = [study for study in current if _has_patient_id(study, patient)]
    if len(current) != 1:
        return RowStatus.AMBIGUOUS if current else RowStatus.OTHER_PATIENT
    if by_date and not has_real_id(current[0].patient_study_attributes):
        return RowStatus.PLACEHOLDER
    return current[0]


def _has_patient_id(study: Study, patient: str) -> bool:
    patient_id = _get_identifier(study, "PatientID")
    return patient in (patient_id, strip_leading_zeros(patient_id))


def _plan_study(
    session: Session, plan: ImportPlan, study: Study, results: Sequence[_SheetResult]
) -> None:
    first, *repeats = results
    if any({**each.fields, "comment": ""} != {**first.fields, "comment": ""} for each in repeats):
        for result in results:
            plan.add_row(RowStatus.ROWS_DISAGREE, result.entry)
        return
    for result in repeats:
        plan.add_row(RowStatus.REPEATED, result.entry)
    decision = _decide_change(session, study, plan.finding, first)
    plan.add_row(decision.status, first.entry, decision.detail)
    if decision.status in (RowStatus.NEW, RowStatus.CHANGED):
        plan.changes.append(PlannedChange(first, study.id, study.content_revision, decision))
        plan.signed_count += study.signed


def _decide_change(
    session: Session, study: Study, finding: Finding, result: _SheetResult
) -> _Decision:
    """Return the study's pathology with the row's results. Other results of an import stay."""
    previous = consensus.get_latest_reviews(session, study, finding.label).get(PATHOLOGY_REVIEWER)
    fields = dict(get_annotation(previous))
    if "olgim_stage" in result.fields:  # metaplasia may have followed from the earlier stage
        fields["metaplasia"] = None if fields["olgim_stage"] else fields["metaplasia"]
    if finding.is_atrophy and fields["histology"] != result.fields["histology"]:
        fields["olga_stage"] = ""
    pathology = StudyAnnotation.model_validate(fields | result.fields).apply_stages(finding)
    if study.held or study.state is StudyState.WITHDRAWN:
        return _Decision(RowStatus.HELD if study.held else RowStatus.WITHDRAWN, pathology)
    if (
        previous
        and get_annotation(previous) == pathology
        and consensus.covers_study(previous, study)
    ):
        return _Decision(RowStatus.UNCHANGED, pathology)
    if contradiction := pathology.find_contradiction(finding):
        return _Decision(RowStatus.CONTRADICTION, pathology, contradiction)
    if conflict := find_conflict(session, study, finding.label, pathology):
        return _Decision(RowStatus.CONFLICT, pathology, conflict)
    if previous:
        return _Decision(
            RowStatus.CHANGED, pathology, f"{pathology.histology}, was {previous.histology}"
        )
    return _Decision(RowStatus.NEW, pathology, pathology.histology)
