"""The line that states each site's result."""

from monai_bundle.core.anatomy import Site
from monai_bundle.core.results import Outcome, SiteResult
from monai_bundle.inference.decisions import MIN_SITE_FRAMES
from plugin.reports.report_data import ReportData
from plugin.reports.wording import format_basis, format_count, format_finding_name


def format_basis_and_site_lines(report_data: ReportData) -> list[str]:
    """Return the basis and each site's line. In a signed result, the basis comes first."""
    basis, site_lines = format_basis(report_data), format_site_lines(report_data)
    return [basis, *site_lines] if report_data.signature else [*site_lines, basis]


def format_site_lines(report_data: ReportData) -> list[str]:
    """Return one line for each site that the bundle gives a result for."""
    return [format_site_line(report_data, site) for site in report_data.conclusion.sites]


def format_site_line(report_data: ReportData, site: Site) -> str:
    """Return the model's result for `site`, which in a signed result is marked as the model's."""
    result = report_data.conclusion.sites[site]
    # "Antrum" alone could be read as the product's name.
    title = f"Gastric {site}"
    if report_data.signature:
        title = f"The model, before review, on the gastric {site}"
    if not result.frames:
        return f"{title}: {_describe_missing_site(report_data, site)}."
    if result.outcome is Outcome.NOT_ASSESSABLE:
        return f"{title}: photographed but not assessable ({_describe_shortfall(result)})."
    line = f"{title}: {_describe_outcome(report_data, site)}."
    if site not in report_data.manifest.site_performance:
        line += " Model untested at this site."
    return line


def _describe_missing_site(report_data: ReportData, site: Site) -> str:
    frames = report_data.frames
    if all(frame.result.site is None for frame in frames):
        return "no result, because the images' sites are not known"
    light = report_data.manifest.scope.light
    in_light = [frame for frame in frames if light is None or frame.result.light in (light, None)]
    if any(
        frame.result.site in (Site.STOMACH, None) or frame.label.site is site for frame in in_light
    ):
        return "no result, because no image was recognised as this site"
    if len(in_light) < len(frames):
        return f"not photographed in {light} light"
    return "not photographed"


def _describe_shortfall(result: SiteResult) -> str:
    if result.assessed >= MIN_SITE_FRAMES:
        return "too few of the study's images could be assessed"
    images = format_count(result.frames, "image")
    return f"{result.assessed} of {images} assessed, and a result needs {MIN_SITE_FRAMES}"


def _describe_outcome(report_data: ReportData, site: Site) -> str:
    result = report_data.conclusion.sites[site]
    finding = format_finding_name(report_data)
    statement = {
        Outcome.POSITIVE: f"suggests {finding}",
        Outcome.NEGATIVE: f"suggests no {finding}",
        Outcome.INDETERMINATE: "indeterminate",
    }[result.outcome]
    assessed = format_count(result.assessed, "assessed image")
    if positive_count := report_data.count_outcome(Outcome.POSITIVE, site):
        return f"{statement} ({positive_count} of {assessed} positive)"
    return f"{statement} ({assessed})"
