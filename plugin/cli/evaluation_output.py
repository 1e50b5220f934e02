"""Printing an evaluation on the terminal."""

from typing import TYPE_CHECKING

from plugin.cli.output import print_table, stdout, strip_control_characters

if TYPE_CHECKING:
    from monai_bundle.training.evaluation.validation import Evaluation

_MAX_LISTED_LINES = 10


def print_evaluation(evaluation: Evaluation) -> None:
    """Print the metrics, what was left out, and the verdict."""
    from monai_bundle.training.evaluation import tables

    if formatted_tables := tables.format_tables(evaluation):
        stdout.print(f"Method: {evaluation.method}. {tables.INTERVAL_NOTE}")
    for header, *rows in formatted_tables:
        print_table([strip_control_characters(title) for title in header], rows)
    if evaluation.operating_point:
        stdout.print(tables.format_operating_point(evaluation.operating_point))
    if comparison := evaluation.comparison:
        print_list(
            f"Compared with {strip_control_characters(comparison.other)}",
            tables.format_paired_comparison(comparison),
        )
    if evaluation.other_rejected_fraction is not None:
        stdout.print(
            f"Frames labelled 'other' that were declined: {evaluation.other_rejected_fraction:.0%}"
        )
    print_list(
        "Sites and light modes that are not assessed",
        [f"{name}: {count}" for name, count in evaluation.out_of_scope.items()],
    )
    print_list(
        "Frames left out", [f"{name}: {reason}" for name, reason in evaluation.unusable.items()]
    )
    print_list(
        "The same picture under two patients, who count as one",
        [" = ".join(pair) for pair in evaluation.duplicates],
    )
    print_list(
        "Recognised from the bundle's training. To test without them, leave out their patients",
        [f"{name}: {match}" for name, match in evaluation.known_frames.items()],
    )
    if evaluation.validated:
        stdout.print("Validated: the external test passed.", style="green")
    elif not evaluation.unmet_criteria:
        stdout.print("Cross-validation met every criterion.", style="green")
    print_list("Not validated, so for research only", evaluation.validation_failures)


def print_list(title: str, lines: list[str]) -> None:
    """Print `title` and the first of `lines`, or nothing if there are none."""
    if lines:
        stdout.print(f"{title}:", style="yellow")
        for line in lines[:_MAX_LISTED_LINES]:
            stdout.print(f"  - {strip_control_characters(line)}")
        if len(lines) > _MAX_LISTED_LINES:
            stdout.print(
                f"  and {len(lines) - _MAX_LISTED_LINES} more; "
                "`antrum evaluate --json` lists them all"
            )
