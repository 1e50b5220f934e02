"""The text about a whole study that clinicians read, which every result object shares."""

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome
from monai_bundle.inference.evidence import Performance
from monai_bundle.inference.manifest import Manifest
from monai_bundle.inference.scope import Scope
from plugin import __version__
from plugin.core.text import normalise_date
from plugin.reports.report_data import ReportData


def format_status(report_data: ReportData) -> str | None:
    """Return the short warning for a series description, or None for a validated model."""
    if report_data.manifest.demonstration:
        return "research only, demonstration"
    return None if report_data.manifest.validated else "research only"


def format_series_description(report_data: ReportData, series_name: str) -> str:
    """Return the Series Description.

    Viewers show about 24 characters, which must identify the series and include the warning.
    """
    first_version = report_data.series.first_version
    name = series_name if first_version == 1 else f"{series_name} {first_version}"
    signed = "signed" if report_data.signature else None
    return ", ".join(filter(None, (name, format_status(report_data), signed, "Antrum AI")))


def format_headline(report_data: ReportData) -> str:
    """Return the conclusion as a sentence: the reviewer's if signed, or else the model's."""
    if report_data.signature is None:
        return format_suggestion(report_data)
    finding = format_finding_name(report_data)
    statement = {
        Outcome.POSITIVE: f"{finding} seen",
        Outcome.NEGATIVE: f"no {finding} seen",
        Outcome.INDETERMINATE: f"indeterminate, {finding} is neither shown nor ruled out",
        Outcome.NOT_ASSESSABLE: f"not assessable for {finding}, which is not a negative result",
    }[report_data.outcome]
    return f"Reviewed by {format_person_name(report_data.signature.name)}: {statement}."


def format_review(report_data: ReportData) -> str | None:
    """Return the reviewer's grade, pathology and comment, or None if there are none."""
    if report_data.signature is None:
        return None
    annotation = report_data.signature.annotation
    parts = (
        annotation.grade and f"Kimura-Takemoto grade: {annotation.grade}.",
        annotation.histology
        and f"Histology: {annotation.histology} for {format_finding_name(report_data)}.",
        annotation.olga_stage and f"OLGA stage: {annotation.olga_stage}.",
        annotation.olgim_stage and f"OLGIM stage: {annotation.olgim_stage}.",
        annotation.metaplasia and f"Intestinal metaplasia: {annotation.metaplasia}.",
        annotation.h_pylori and f"H. pylori: {annotation.h_pylori}.",
        annotation.comment and f"Comment: {' '.join(annotation.comment.split())}",
    )
    return " ".join(filter(None, parts)) or None


def format_suggestion(report_data: ReportData) -> str:
    """Return the model's conclusion as a sentence."""
    conclusion = report_data.conclusion
    finding = format_finding_name(report_data)
    assessed = format_count(conclusion.assessed, "assessed image")
    positive_count = report_data.count_outcome(Outcome.POSITIVE)
    match conclusion.outcome:
        case Outcome.POSITIVE if not positive_count:
            return f"Suggests {finding}, from {assessed} taken together."
        case Outcome.POSITIVE:
            return f"Suggests {finding}, seen in {positive_count} of {assessed}."
        case Outcome.NEGATIVE:
            return _describe_negative(report_data)
        case Outcome.INDETERMINATE if conclusion.antrum_missing:
            return _describe_missing_antrum(report_data)
        case Outcome.INDETERMINATE:
            return f"Indeterminate: {finding} is neither shown nor ruled out by {assessed}."
        case Outcome.NOT_ASSESSABLE:
            return f"Not assessable: no conclusion on {finding}. This is not a negative result."


def _describe_missing_antrum(report_data: ReportData) -> str:
    has_uncertain_site = any(
        frame.result.probability is not None and frame.result.site in (Site.STOMACH, None)
        for frame in report_data.frames
    )
    cause = (
        "no assessed image was recognised as the antrum, where atrophy starts"
        if has_uncertain_site
        else "the antrum, where atrophy starts, was not assessed"
    )
    return f"Indeterminate: {format_finding_name(report_data)} is not ruled out, because {cause}."


def _describe_negative(report_data: ReportData) -> str:
    """Return the negative conclusion, which counts indeterminate and positive images apart."""
    text = f"Suggests a negative result: no {format_finding_name(report_data)} seen in "
    text += format_count(report_data.count_outcome(Outcome.NEGATIVE), "assessed image")
    others = [
        f"{count} {'was' if count == 1 else 'were'} {outcome}"
        for outcome in (Outcome.INDETERMINATE, Outcome.POSITIVE)
        if (count := report_data.count_outcome(outcome))
    ]
    return f"{text}; {' and '.join(others)}." if others else f"{text}."


def format_basis(report_data: ReportData) -> str:
    """Return the model's probability and image counts, or its conclusion in a signed result."""
    if report_data.signature:
        return f"The model's result, before review: {format_suggestion(report_data)}"
    conclusion = report_data.conclusion
    config = report_data.manifest.decision_config
    text = f"{conclusion.assessed} of {format_count(conclusion.frames, 'image')} could be assessed"
    if copy_count := len(report_data.frames) - conclusion.frames:
        text += f", not counting {copy_count} exact {'copy' if copy_count == 1 else 'copies'}"
    if conclusion.probability is None:
        in_scope_count = conclusion.frames - conclusion.out_of_scope
        requirement = format_requirement(report_data.manifest, conclusion.frames, in_scope_count)
        return f"{text}; {requirement}."
    # The counts precede the percentage, so that no two numbers are adjacent.
    measure = "probability" if config.study.calibrated else "uncalibrated score"
    text += f". The {measure} for the study is {format_percent(conclusion.probability)}."
    positive_frames = report_data.get_frames_with_outcome(Outcome.POSITIVE)
    if not positive_frames or conclusion.outcome is Outcome.POSITIVE:
        return text
    images = format_count(report_data.count_outcome(Outcome.POSITIVE), "image")
    finding = format_finding_name(report_data)
    evidence = f"{images} suggested {finding} (see {positive_frames[0].name.lower()})"
    is_patchy = (
        conclusion.outcome is Outcome.INDETERMINATE
        and not conclusion.antrum_missing
        and conclusion.probability < config.study.negative_below
    )
    if is_patchy:
        return f"{text} That is low, but the finding may be patchy: {evidence}."
    return f"{text} Please check: {evidence}."


def format_requirement(manifest: Manifest, frame_count: int, in_scope_count: int) -> str:
    """Return how many assessed images a study of `frame_count` frames needs for a conclusion."""
    config = manifest.decision_config
    required_count = config.get_required_frame_count(in_scope_count)
    is_all_in_scope = in_scope_count == frame_count
    text = f"a conclusion needs at least {required_count}"
    if required_count > config.min_frames:
        total = "all" if is_all_in_scope else f"the {in_scope_count} in the model's scope"
        return f"{text}, which is {config.min_assessed_fraction:.0%} of {total}"
    return text if is_all_in_scope else f"{text} of {manifest.scope.format_description()}"


def format_warning(manifest: Manifest) -> str | None:
    """Return the research-only warning, or None for a validated model."""
    if manifest.demonstration:
        return "Demonstration, research only: this model says nothing about patients."
    if not manifest.validated:
        return "For research only: the model has not been validated."
    return None


def format_limitations(report_data: ReportData) -> str:
    """Return the sentences that state what the analysis does not cover."""
    manifest = report_data.manifest
    scope = manifest.scope
    sentences = ["This analysis does not assess H. pylori status or cancer."]
    if scope != Scope():
        sentences.append(f"The model assesses {scope.format_description()}, and no other images.")
    if scope.sites is not None:
        sentences.append("Sites are recognised automatically, and may be wrong.")
    elif not manifest.checks_site:
        sentences.append("The model does not check the site that an image shows.")
    if manifest.measured_without_scope:
        sentences.append(
            "The model's figures were measured under the earlier rules, before frames were "
            "selected by site and light."
        )
    if not report_data.signature:
        sentences.append("The result is a suggestion for a clinician to confirm.")
    return " ".join([*sentences, "Antrum is not a certified medical device."])


def format_version(report_data: ReportData) -> str:
    """Return the report's verification state, version and time, and which version it replaces."""
    state = "Preliminary, not reviewed by a clinician"
    if report_data.signature:
        state = f"Verified and signed by {format_person_name(report_data.signature.name)}"
    text = f"{state}. Version {report_data.version}, {report_data.created_at:%Y-%m-%d %H:%M:%S %z}."
    if report_data.version > 1:
        text += f" It replaces version {report_data.version - 1}, which may still be in the PACS."
    return text


def format_patient(report_data: ReportData) -> str:
    """Return the patient's name for display."""
    name = format_person_name(report_data.patient_study_attributes.get("PatientName", "").strip())
    return f"Patient: {name or 'no name'}"


def format_exam(report_data: ReportData) -> str:
    """Return the exam date, and the patient's birth date and ID."""
    attributes = report_data.patient_study_attributes

    def format_date(keyword: str) -> str:
        value = normalise_date(attributes.get(keyword, ""))
        return f"{value[:4]}-{value[4:6]}-{value[6:]}" if value else "unknown"

    return (
        f"Exam date: {format_date('StudyDate')} | Birth date: {format_date('PatientBirthDate')} | "
        f"Patient ID: {attributes.get('PatientID') or 'none'}"
    )


def format_model(report_data: ReportData) -> str:
    """Return Antrum's version and the model's hash as a sentence."""
    return f"Antrum {__version__}, model {report_data.model_hash}."


def format_performance(report_data: ReportData) -> str:
    """Return the model's cross-validated metrics, attached tests and validation failures."""
    manifest = report_data.manifest
    performance = manifest.performance
    text = "It has no cross-validated figures for patients."
    if performance and not manifest.demonstration:
        text = f"Cross-validated on {_describe_metrics(performance)}."
    for site, site_performance in manifest.site_performance.items():
        text += f" For the gastric {site}, on {_describe_metrics(site_performance)}."
    sites = report_data.conclusion.sites
    if untested := [site for site in sites if site not in manifest.site_performance]:
        text += (
            f" There is no evidence of its accuracy for the gastric {' or '.join(untested)} alone."
        )
    for test in manifest.attached.tests:
        text += f" {test.format_summary()}"
    if not manifest.validated:
        text += f" Not validated: {'; '.join(manifest.validation_failures)}."
    return text


def _describe_metrics(performance: Performance) -> str:
    return f"{format_count(performance.patients, 'patient')}: {performance.format_metrics()}"


def format_finding_name(report_data: ReportData) -> str:
    """Return the finding's name for use mid-sentence. "H. pylori" and "GIM" keep their case."""
    name = report_data.manifest.finding.name
    return name[0].lower() + name[1:] if name[1:2].islower() and "'" not in name else name


def format_person_name(name: str) -> str:
    """Return a DICOM person name for display: the family name, then the other components."""

    def format_group(component_group: str) -> str:
        family_name, *components = component_group.split("^")
        return ", ".join(filter(None, (family_name, " ".join(filter(None, components)))))

    return " = ".join(filter(None, map(format_group, name.split("="))))


def format_percent(probability: float) -> str:
    """Return `probability`, from 0 to 1, as a whole percentage that is never 0% or 100%."""
    return ">99%" if probability > 0.99 else "<1%" if probability < 0.01 else f"{probability:.0%}"


def format_count(count: int, noun: str) -> str:
    """Return `count` followed by `noun`, which is pluralised unless `count` is 1."""
    return f"{count} {noun}{'' if count == 1 else 's'}"
