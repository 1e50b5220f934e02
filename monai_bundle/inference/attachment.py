"""Attaching tests to a bundle, and the section of its card that states its evidence."""

import fcntl
import os
import re
from collections.abc import Iterable
from pathlib import Path

from monai_bundle.inference.evidence import CARD_PATH, TESTS_PATH, AttachedTest
from monai_bundle.inference.manifest import METADATA_PATH, Bundle, Manifest

# The alternatives after the first match the statements in a card of bundle format 1.
_EVIDENCE_SECTION = re.compile(
    r"^## Evidence\n.*?(?=^## |\Z)|^\*\*Validated\*\* by [^\n]*\n+"
    r"|^\*\*Research only\. Not validated:\*\*\n+(?:- [^\n]*\n)*\n*",
    re.MULTILINE | re.DOTALL,
)


def attach_tests(root: Path, tests: Iterable[AttachedTest]) -> list[AttachedTest]:
    """Add to the bundle in `root` those of `tests` that it lacks, and return them."""
    with (root / METADATA_PATH).open("rb") as lock_file:
        fcntl.flock(lock_file, fcntl.LOCK_EX)
        existing_tests = Bundle.open(root).manifest.attached.tests
        new_tests = [test for test in tests if test not in existing_tests]
        for test in new_tests:
            _replace_file(root, f"{TESTS_PATH}/{test.id}.json", test.model_dump_json())
        if new_tests:
            update_card(root)
    return new_tests


def update_card(root: Path) -> None:
    """Write the evidence section into the card of the bundle in `root`, if it has a card."""
    if (card_path := root / CARD_PATH).is_file():
        card = _EVIDENCE_SECTION.sub("", card_path.read_text("utf-8"))
        summary, separator, sections = card.partition("\n## ")
        section = _format_evidence_section(Bundle.open(root).manifest)
        _replace_file(root, CARD_PATH, f"{summary}\n{section}{separator}{sections}")


def _format_evidence_section(manifest: Manifest) -> str:
    """Return the card's section on the level of evidence and each attached test, in Markdown."""
    failures = "; ".join(manifest.validation_failures)
    status = "**Validated.**" if manifest.validated else f"**Research only:** {_escape(failures)}."
    items = [
        f"`test-{test.id}`: {_escape(test.format_summary())}" for test in manifest.attached.tests
    ]
    items += [f"`test-{test_id}` was edited or removed." for test_id in manifest.attached.lost_ids]
    paragraphs = (
        "## Evidence",
        f"{status} Level of evidence: {manifest.evidence_level}.",
        "\n".join(f"- {item}" for item in items) or "No test is attached.",
    )
    return "\n\n".join(paragraphs) + "\n"


def _escape(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>&|~]", r"\\\g<0>", text)


def _replace_file(root: Path, relative_path: str, text: str) -> None:
    """Write the file atomically, with the permissions of the bundle's metadata."""
    path, mode = root / relative_path, (root / METADATA_PATH).stat().st_mode & 0o666
    path.parent.mkdir(mode | (mode & 0o444) >> 2, parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.tmp")
    with temporary_path.open("w", encoding="utf-8") as file:
        os.fchmod(file.fileno(), mode)
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    temporary_path.replace(path)
