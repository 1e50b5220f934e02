"""The PDF, checked by qpdf and read back by Poppler."""

import pytest

from plugin.reports.pdf import build_pdf
from testkit.dicom import build_study
from testkit.pdf import count_pdf_images, read_pdf_text
from tests.plugin.reports.report_builders import build_results, build_study_data, sign_report

RESULTS = build_results("antrum", 0.9, 0.95, 0.8, None) + build_results("corpus", 0.2, 0.1, 0.3)


@pytest.mark.parametrize("name", ["Nguyễn Đức", "山田太郎", "Иванов", "<b>&amp;(x)"])
def test_build_pdf_shows_patient_conclusion_sites_and_key_frames(tmp_path, name):
    (image,) = build_study(1, PatientName=name, SpecificCharacterSet="ISO_IR 192")
    path = tmp_path / "report.pdf"
    path.write_bytes(build_pdf(build_study_data(tmp_path, RESULTS, image)))
    text = read_pdf_text(path)
    for expected in (name, "preliminary", "Suggests atrophic", "Gastric corpus", "research only"):
        assert expected in text
    assert count_pdf_images(path) >= 2  # equal frames share one image


def test_build_pdf_fits_longest_review_on_one_page(tmp_path):
    report_data = build_study_data(tmp_path, RESULTS)
    signed = sign_report(report_data, outcome="negative", comment="remark " * 570)
    (path := tmp_path / "report.pdf").write_bytes(build_pdf(signed))
    text = read_pdf_text(path)
    for expected in ("Reviewed by Reviewer: no atrophic", "…", "not a certified medical device"):
        assert expected in text
    assert count_pdf_images(path) >= 1
