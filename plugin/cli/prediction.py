"""The command `antrum predict`."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from plugin.cli.output import stderr, stdout, strip_control_characters
from plugin.core.errors import ApplicationError

if TYPE_CHECKING:
    from monai_bundle.core.results import SiteResult, StudyResult
    from plugin.research.results import PredictedFrame, PredictedStudy

app = typer.Typer()


@app.command("predict")
def predict_images(
    paths: Annotated[list[Path], typer.Argument(help="Images, DICOM files or directories.")],
    bundle: Annotated[Path, typer.Option(help="A bundle from `antrum train`.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    csv_path: Annotated[
        Path | None, typer.Option("--csv", help="Write a table to this file.")
    ] = None,
    studies: Annotated[
        bool,
        typer.Option(
            "--studies", help="Give a result for each Study Instance UID, or else each directory."
        ),
    ] = False,
    heat_maps: Annotated[
        Path | None, typer.Option(help="Save a heat map of each assessed frame here.")
    ] = None,
) -> None:
    """Score each frame alone, or whole studies."""
    from plugin.research.model import load_model

    if csv_path and as_json:
        raise ApplicationError("Give --json or --csv, not both.")
    if csv_path and csv_path.suffix.lower() != ".csv":
        raise ApplicationError(f"--csv takes the name of a .csv file to write, not {csv_path}.")
    model = load_model(bundle)
    if not model.validated:
        stderr.print("Research only: this model has not been validated.", style="yellow")
    if csv_path:
        results = (model.predict_studies if studies else model.predict)(paths, heat_maps=heat_maps)
        results.to_csv(csv_path)
        stdout.print(f"Wrote {len(results)} rows to {csv_path}.")
    elif studies:
        for study in model.iter_studies(paths, heat_maps=heat_maps):
            if as_json:
                print(json.dumps({"study": study.study} | study.model_dump(mode="json")))
            else:
                _print_lines(_describe_study(study, model.finding))
    else:
        for frame in model.iter_frames(paths, heat_maps=heat_maps):
            if as_json:
                print(json.dumps(frame.to_json_values(frame.path)))
            else:
                _print_lines([_describe_frame(frame, model.finding)])


def _print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        stdout.print(strip_control_characters(line))


def _describe_frame(result: PredictedFrame, finding_name: str) -> str:
    name = f"{result.path}, frame {result.frame}" if result.frame > 1 else str(result.path)
    if not result.in_scope:
        return f"{name}: not assessed: {result.reason}"
    detail = result.reason or f"{finding_name}: {result.probability:.0%}"
    site = f", {result.site}" if result.site else ""
    return f"{name}: {result.outcome.replace('_', ' ')} ({detail}){site}"


def _describe_study(result: PredictedStudy, finding_name: str) -> Iterable[str]:
    def describe_result(each: StudyResult | SiteResult) -> str:
        probability = (
            "" if each.probability is None else f"{finding_name}: {each.probability:.0%}; "
        )
        counts = f"frames assessed: {each.assessed} of {each.frames}"
        return f"{each.outcome.replace('_', ' ')} ({probability}{counts})"

    yield f"{result.study}: {describe_result(result)}"
    for site, site_result in result.sites.items():
        description = describe_result(site_result) if site_result.frames else "no frame recognised"
        yield f"  {site}: {description}"
    if result.antrum_missing:
        yield "  A negative result needs the antrum, where atrophy starts."
