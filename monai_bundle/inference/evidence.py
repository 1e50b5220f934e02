"""A bundle's evidence: its metrics, and the tests that were attached after training.

An attached test is a file beside the card, so that it leaves the model's hash unchanged.
"""

import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import Path

from pydantic import AwareDatetime, Field

from monai_bundle.core.stored_schema import StoredSchema

CARD_PATH = "docs/README.md"
TESTS_PATH = "docs/tests"

TEST_NAME_PATTERN = r"^[^\\\x00-\x1f\x7f]{1,64}$"
_CARD_TEST_ID = re.compile(rb"`test-([0-9a-f]{16})`")


class EvidenceLevel(StrEnum):
    """What has been shown about a model. Only at the last level is it not "research only"."""

    NONE = "none"
    CROSS_VALIDATED = "cross-validated"
    EXTERNALLY_TESTED = "externally tested"


class Performance(StoredSchema, frozen=True):
    """Patient-level metrics, for reports."""

    patients: int
    """The number of patients that were assessed."""
    auc: float
    auc_interval: tuple[float, float]
    sensitivity: float
    specificity: float

    def format_metrics(self) -> str:
        """Return the metrics as a clause."""
        low, high = self.auc_interval
        return (
            f"AUC {self.auc:.2f} (95% interval {low:.2f} to {high:.2f}), "
            f"sensitivity {self.sensitivity:.0%}, specificity {self.specificity:.0%}"
        )


class AttachedTest(StoredSchema, frozen=True):
    """The result of one test of a finished model."""

    name: str = Field(pattern=TEST_NAME_PATTERN)
    created_at: AwareDatetime
    model_hash: str
    data_digest: str
    """The hash of the test's frames and labels, so that repeating it attaches nothing."""
    positive_patients: int
    negative_patients: int
    """Like `positive_patients`, it counts those who got a conclusion."""
    performance: Performance | None
    failures: tuple[str, ...]
    """The criteria that it did not meet. Empty if it passed."""
    conclusive: bool
    """Whether it had enough patients, all outside the training data, and no confounder."""

    @property
    def id(self) -> str:
        return _compute_test_id(self.model_dump_json().encode())

    @property
    def passed(self) -> bool:
        return self.conclusive and not self.failures

    def format_summary(self) -> str:
        """Return the test's patients, metrics and verdict as sentences."""
        text = (
            f'Test "{self.name}" of {self.created_at:%Y-%m-%d}, on {self.positive_patients} '
            f"positive and {self.negative_patients} negative patients"
        )
        if self.performance:
            text += f": {self.performance.format_metrics()}"
        return f"{text}. " + (
            "Passed." if self.passed else f"Not passed: {'; '.join(self.failures)}."
        )


@dataclass(frozen=True)
class AttachedTests:
    """The tests in a bundle's directory."""

    tests: tuple[AttachedTest, ...] = ()
    """Oldest first."""
    lost_ids: tuple[str, ...] = ()
    """The IDs of tests that are damaged, or are on the card and have no file."""

    def find_failure(self) -> str | None:
        """Return why the tests do not validate the model, or None. The last conclusive decides."""
        if self.lost_ids:
            return f"its attached test {self.lost_ids[0]} was edited or removed"
        latest = next((test for test in reversed(self.tests) if test.conclusive), None)
        if latest is None:
            return "it has not passed a test on patients outside its training"
        return None if latest.passed else f'it failed its latest external test, "{latest.name}"'

    def has_test_since(self, time: datetime) -> bool:
        return any(test.created_at > time for test in self.tests)


def read_attached_tests(root: Path, model_hash: str) -> AttachedTests:
    """Return the tests of the bundle in `root`, whose hash is `model_hash`."""
    card_path = root / CARD_PATH
    card = card_path.read_bytes() if os.access(card_path, os.R_OK) else b""
    expected_ids = {test_id.decode() for test_id in _CARD_TEST_ID.findall(card)}
    tests = {}
    for path in list_test_files(root):
        expected_ids.add(path.stem)
        if _compute_test_id(content := path.read_bytes()) == path.stem:
            test = AttachedTest.model_validate_json(content)
            if test.model_hash == model_hash:
                tests[path.stem] = test
    return AttachedTests(
        tuple(sorted(tests.values(), key=lambda test: test.created_at)),
        tuple(sorted(expected_ids - tests.keys())),
    )


def list_test_files(root: Path) -> Iterable[Path]:
    return (root / TESTS_PATH).glob("[0-9a-f]" * 16 + ".json")


def _compute_test_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
