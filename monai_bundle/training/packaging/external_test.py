"""Recording an evaluation in the bundle that it tested."""

from datetime import UTC, datetime

from monai_bundle.inference.attachment import attach_tests
from monai_bundle.inference.evidence import AttachedTest
from monai_bundle.inference.manifest import Bundle
from monai_bundle.training.evaluation.validation import Evaluation


def attach_evaluation(bundle: Bundle, evaluation: Evaluation, name: str) -> bool:
    """Attach `evaluation` of `bundle` as the test `name`, unless its data was tested before.

    Repeating an old test would make it the latest, and overrule a failure. Return whether it was
    attached.
    """
    if any(test.data_digest == evaluation.data_digest for test in bundle.manifest.attached.tests):
        return False
    test = AttachedTest(
        name=name,
        created_at=datetime.now(UTC),
        model_hash=bundle.hash,
        data_digest=evaluation.data_digest,
        positive_patients=evaluation.assessed_patients[0],
        negative_patients=evaluation.assessed_patients[1],
        performance=evaluation.performance,
        failures=tuple(evaluation.unmet_criteria),
        conclusive=evaluation.conclusive,
    )
    return bool(attach_tests(bundle.root, [test]))
