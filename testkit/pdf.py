"""Independent readers of PDF files."""

from testkit.processes import run_process
from testkit.requirements import require_tool


def read_pdf_text(path):
    """Return the text with single spaces. Assert that the file is valid and has one page."""
    run_process(require_tool("qpdf"), "--check", path, check=True)
    text = run_process(require_tool("pdftotext"), path, "-", check=True).stdout
    assert text.count("\f") == 1
    return " ".join(text.split())


def count_pdf_images(path):
    listing = run_process(require_tool("pdfimages"), "-list", path, check=True).stdout
    return len(listing.splitlines()) - 2
