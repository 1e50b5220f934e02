"""The PDF download of a study that has no report yet."""

from testkit.console import ConsoleClient
from testkit.dicom import assign_new_uids
from testkit.pipeline import build_tiny_study
from tests.plugin.web.pipeline_console import serve_console


def test_corrected_copy_of_signed_study_opens_and_offers_no_pdf(pipeline):
    pipeline.deliver_images(images := build_tiny_study(PatientName="Old^"))
    pipeline.sign_study(1)
    pipeline.archive.remove_study(images[0].StudyInstanceUID)
    assert pipeline.deliver_images(assign_new_uids(images, PatientName="New^"))[1] == "reopened"
    with serve_console(pipeline) as harness:
        client = ConsoleClient(harness)
        page, download = client.get("/studies/2"), client.get("/studies/2/report.pdf")
    assert (page.status_code, download.status_code) == (200, 409)
    assert "report.pdf" not in page.text
