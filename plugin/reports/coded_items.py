"""The coded content of both SRs: the conclusion, each site's result, and the reviewer's grade."""

import highdicom as hd
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from monai_bundle.core.anatomy import STOMACH_SITES, Site
from monai_bundle.core.results import Outcome
from monai_bundle.inference.manifest import PRIVATE_SCHEME
from plugin.reports.document import CONTAINS, MODIFIER
from plugin.reports.report_data import ReportData

ABSENT = Code("373572006", "SCT", "Clinical finding absent")
NOT_ASSESSABLE = Code("NOT-ASSESSABLE", PRIVATE_SCHEME, "Not assessable")

SITE_CODES = {
    Site.OESOPHAGUS: Code("32849002", "SCT", "Esophagus"),
    Site.ANTRUM: Code("66051006", "SCT", "Pyloric antrum"),
    Site.CORPUS: Code("68560004", "SCT", "Body of stomach"),
    Site.STOMACH: Code("69695003", "SCT", "Stomach"),
    Site.DUODENUM: Code("38848004", "SCT", "Duodenum"),
    Site.COLON: Code("71854001", "SCT", "Colon"),
}

_ASSOCIATED_FINDING = Code("246090004", "SCT", "Associated finding")
GRADE = Code("KIMURA-TAKEMOTO", PRIVATE_SCHEME, "Kimura-Takemoto grade")


def get_finding_code(report_data: ReportData) -> Code:
    """Return the code of the finding that the model detects."""
    finding = report_data.manifest.finding
    return Code(finding.code, finding.scheme, finding.name)


def get_outcome_code(report_data: ReportData, outcome: Outcome) -> Code:
    """Return the code of `outcome`, which for a positive one is that of the finding."""
    outcome_codes: dict[Outcome, Code] = {
        Outcome.POSITIVE: get_finding_code(report_data),
        Outcome.NEGATIVE: ABSENT,
        Outcome.INDETERMINATE: codes.SCT.Indeterminate,
        Outcome.NOT_ASSESSABLE: NOT_ASSESSABLE,
    }
    return outcome_codes[outcome]


def build_conclusion_item(report_data: ReportData) -> hd.sr.CodeContentItem:
    """Return the study's coded outcome, with the stomach as its site if the scope is within it."""
    sites = report_data.manifest.scope.sites
    site = Site.STOMACH if sites and set(sites) <= set(STOMACH_SITES) else None
    return _build_outcome_item(
        report_data, codes.DCM.Conclusion, report_data.outcome, site, CONTAINS
    )


def build_site_items(
    report_data: ReportData, site: Site, relationship: hd.sr.RelationshipTypeValues
) -> list[hd.sr.CodeContentItem]:
    """Return the model's coded outcome for `site`, or no item if the result is signed.

    A receiver takes every code in a signed SR as verified, and the reviewer signs no site's result.
    """
    if report_data.signature:
        return []
    outcome = report_data.conclusion.sites[site].outcome
    return [_build_outcome_item(report_data, codes.DCM.Finding, outcome, site, relationship)]


def build_grade_items(report_data: ReportData) -> list[hd.sr.CodeContentItem]:
    """Return the reviewer's coded grade, or no item if there is none."""
    if not report_data.signature or not (grade := report_data.signature.annotation.grade):
        return []
    return [hd.sr.CodeContentItem(GRADE, Code(grade, PRIVATE_SCHEME, grade), CONTAINS)]


def build_site_modifier(site: Site) -> hd.sr.CodeContentItem:
    """Return the Finding Site modifier for `site`."""
    return hd.sr.CodeContentItem(codes.SCT.FindingSite, SITE_CODES[site], MODIFIER)


def _build_outcome_item(
    report_data: ReportData,
    name: Code,
    outcome: Outcome,
    site: Site | None,
    relationship: hd.sr.RelationshipTypeValues,
) -> hd.sr.CodeContentItem:
    """Return `outcome` as a CODE item. Any but a positive one has the finding as a modifier."""
    finding = get_finding_code(report_data)
    value = get_outcome_code(report_data, outcome)
    item = hd.sr.CodeContentItem(name, value, relationship)
    item.ObservationUID = generate_uid(None)
    modifiers = []
    if outcome is not Outcome.POSITIVE:
        modifiers.append(hd.sr.CodeContentItem(_ASSOCIATED_FINDING, finding, MODIFIER))
    if site:
        modifiers.append(build_site_modifier(site))
    if modifiers:
        item.ContentSequence = modifiers
    return item
