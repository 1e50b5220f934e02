"""Building the content of a result for the patient record."""

from base64 import b64encode

from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome
from monai_bundle.inference.manifest import PRIVATE_SCHEME
from plugin.core.records import Concept, ObservationType, RecordContent, RecordObservation
from plugin.reports import coded_items, frame_wording, wording
from plugin.reports.pdf import build_pdf
from plugin.reports.report_data import EncodedObject, InstanceReference, ReportData
from plugin.reports.site_wording import format_basis_and_site_lines, format_site_line


def build_record_content(report_data: ReportData, *, with_pdf: bool) -> RecordContent:
    """Return the coded conclusion, the sites, the grade and the text of `report_data`."""
    signature = report_data.signature
    finding = coded_items.get_finding_code(report_data)
    conclusion_type = ObservationType(
        key="conclusion", concept=_qualify_concept(report_data, _convert_code(finding))
    )
    observations = [
        _build_outcome(report_data, conclusion_type, report_data.outcome),
        *(_build_site(report_data, site) for site in report_data.conclusion.sites),
    ]
    if signature and (grade := signature.annotation.grade):
        grade_type = ObservationType(key="grade", concept=_convert_code(coded_items.GRADE))
        value = Concept(grade, PRIVATE_SCHEME, grade)
        observations.append(RecordObservation(type=grade_type, value=value))
    return RecordContent(
        created_at=report_data.created_at,
        text_lines=_list_text_lines(report_data),
        observations=observations,
        conclusion=_convert_code(coded_items.get_outcome_code(report_data, report_data.outcome)),
        warning=wording.format_warning(report_data.manifest),
        signer_name=signature.name if signature else None,
        pdf_base64=b64encode(build_pdf(report_data)).decode() if with_pdf else None,
    )


def encode_record_content(content: RecordContent) -> EncodedObject:
    """Return `content` as a JSON object for the outbox, with a new UID and no class or series."""
    reference = InstanceReference("", "", str(generate_uid(None)))
    return EncodedObject(reference, content.model_dump_json().encode())


def _list_text_lines(report_data: ReportData) -> list[str]:
    lines = (
        wording.format_warning(report_data.manifest),
        wording.format_headline(report_data),
        wording.format_review(report_data),
        *format_basis_and_site_lines(report_data),
        *frame_wording.format_label_lines(report_data),
        *frame_wording.format_unassessed_lines(report_data),
        wording.format_limitations(report_data),
        wording.format_version(report_data),
        wording.format_performance(report_data),
        wording.format_model(report_data),
    )
    return list(filter(None, lines))


def _build_site(report_data: ReportData, site: Site) -> RecordObservation:
    """Return the site's result. If signed it is text, because the reviewer signs no site."""
    name = f"{report_data.manifest.finding.name}, gastric {site}"
    site_type = ObservationType(
        key=site.value,
        concept=_qualify_concept(
            report_data, Concept(f"SITE-{site.upper()}", PRIVATE_SCHEME, name)
        ),
        site=_convert_code(coded_items.SITE_CODES[site]),
    )
    if report_data.signature:
        return RecordObservation(type=site_type, value=format_site_line(report_data, site))
    return _build_outcome(report_data, site_type, report_data.conclusion.sites[site].outcome)


def _build_outcome(
    report_data: ReportData, observation_type: ObservationType, outcome: Outcome
) -> RecordObservation:
    return RecordObservation(
        type=observation_type,
        value=_convert_code(coded_items.get_outcome_code(report_data, outcome)),
        is_assessable=outcome is not Outcome.NOT_ASSESSABLE,
    )


def _qualify_concept(report_data: ReportData, concept: Concept) -> Concept:
    """Add the research-only status to the name, for a receiver that shows no report text."""
    status = wording.format_status(report_data)
    return concept._replace(meaning=f"{concept.meaning} ({status})") if status else concept


def _convert_code(code: Code) -> Concept:
    return Concept(code.value, code.scheme_designator, code.meaning)
