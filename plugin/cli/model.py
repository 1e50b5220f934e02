"""Commands that need no service: train, evaluate and upgrade-bundle."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer

from monai_bundle.training.config import Profile
from plugin.cli import sheet_options as sheet
from plugin.cli.context import get_operator, open_installation
from plugin.cli.evaluation_output import print_evaluation
from plugin.cli.output import stderr, stdout, strip_control_characters, track_progress
from plugin.core.errors import ApplicationError

if TYPE_CHECKING:
    from plugin.research.options import Options

app = typer.Typer()

_DATA_HELP = (
    "With --labels, a directory of exams or DICOM files. Otherwise a CSV with path,label,patient, "
    "a directory <label>/<patient>/<image>, an export, or a download of EGID or GastroHUN."
)
DataArgument = Annotated[Path, typer.Argument(help=_DATA_HELP)]
ProfileOption = Annotated[Profile, typer.Option(help="'paper' is the published method, and slow.")]
EpochsOption = Annotated[
    int | None,
    typer.Option(min=0, help="Fine-tune the backbone for this long. [default: 0; paper: 60]"),
]
SeedOption = Annotated[int, typer.Option(min=0, help="The same seed gives the same result.")]
BackboneOption = Annotated[
    str | None,
    typer.Option(
        help="Weights from `antrum pretrain`, or a timm or Hugging Face model such as resnet50."
    ),
]
SitesOption = Annotated[
    str | None,
    typer.Option(
        help="The sites to assess: any, or a list such as antrum,corpus.",
        show_default="stomach for atrophy, otherwise any",
    ),
]
LightOption = Annotated[
    str | None,
    typer.Option(
        help="The light mode to assess: white, enhanced or any.",
        show_default="white for atrophy, otherwise any",
    ),
]
WholeFrameOption = Annotated[
    bool,
    typer.Option("--whole-frame", help="Add whole-frame features to those of the regions."),
]
SensitivityOption = Annotated[
    float | None, typer.Option(help="Choose the threshold for exams that reaches it, such as 0.9.")
]
SpecificityOption = Annotated[float | None, typer.Option(help="Likewise, for the specificity.")]
SubgroupsOption = Annotated[
    str | None,
    typer.Option(
        help="The sheet's columns to give results by.",
        show_default="age, and those with few values",
    ),
]


@app.command("train")
def train_model(
    context: typer.Context,
    data: Annotated[Path | None, typer.Argument(help=_DATA_HELP)] = None,
    bundle: Annotated[
        Path | None, typer.Option("--out", help="The directory to write the bundle to.")
    ] = None,
    reviewed: Annotated[
        bool,
        typer.Option(
            "--reviewed",
            help="Train on the reviewed cases, and on DATA too if given. The result is a "
            "candidate in `antrum model list`.",
        ),
    ] = False,
    config: Annotated[
        Path | None, typer.Option(envvar="ANTRUM_CONFIG", help="The settings, for --reviewed.")
    ] = None,
    labels: sheet.LabelsOption = None,
    id_column: sheet.IdColumnOption = None,
    label_column: sheet.LabelColumnOption = None,
    positive: sheet.PositiveOption = None,
    negative: sheet.NegativeOption = None,
    patient_column: sheet.PatientColumnOption = None,
    worksheet: sheet.WorksheetOption = None,
    sensitivity: SensitivityOption = None,
    specificity: SpecificityOption = None,
    subgroups: SubgroupsOption = None,
    report: Annotated[
        Path | None, typer.Option(help="Also write the files of `antrum evaluate --out` here.")
    ] = None,
    profile: ProfileOption = Profile.DEFAULT,
    epochs: EpochsOption = None,
    evaluate: Annotated[
        bool, typer.Option(help="Without it, the bundle is uncalibrated and unvalidated.")
    ] = True,
    finding_name: Annotated[
        str | None, typer.Option(help="The finding as reports name it.")
    ] = None,
    finding_code: Annotated[
        str | None, typer.Option(help="Its code, such as SCT:84568007.")
    ] = None,
    seed: SeedOption = 0,
    backbone: BackboneOption = None,
    sites: SitesOption = None,
    light: LightOption = None,
    whole_frame: WholeFrameOption = False,
    card_frames: Annotated[
        bool,
        typer.Option(
            "--card-frames",
            help="Show four training frames in the model card. They may have burned-in names.",
        ),
    ] = False,
) -> None:
    """Train a model, evaluate it by patient, and write a MONAI bundle."""
    from plugin.research import training

    options = _get_options(context)
    if reviewed:
        if card_frames:
            raise ApplicationError(
                "--card-frames cannot be combined with --reviewed: an installation's copy of a "
                "bundle omits the frames."
            )
        if config is None or bundle or finding_name or finding_code:
            raise ApplicationError(
                "--reviewed needs --config. It keeps the bundle among the installation's models, "
                "under the finding that was reviewed, so it takes no --out and no finding."
            )
        _train_candidate(config, data, options, report, evaluate=evaluate)
        return
    if data is None or bundle is None:
        raise ApplicationError("Give DATA and --out, or --reviewed and --config.")
    evaluation = training.train(
        data,
        bundle,
        evaluate=evaluate,
        report=report,
        finding_name=finding_name,
        finding_code=finding_code,
        card_frames=card_frames,
        on_message=_print_message,
        progress=track_progress,
        **options,
    )
    print_evaluation(evaluation)
    stdout.print(f"Wrote {bundle}. Its model card is {bundle / 'docs' / 'README.md'}.")


def _train_candidate(
    config: Path, data: Path | None, options: Options, report: Path | None, *, evaluate: bool
) -> None:
    from plugin.registry import get_current_finding
    from plugin.research.options import build_evaluation_config, build_training_config
    from plugin.research.training import read_data

    if options.get("labels") and data is None:
        raise ApplicationError("--labels describes DATA. For stored studies, use import-labels.")
    installation = open_installation(config)
    with installation.database.begin_read() as session:
        label = get_current_finding(installation, session).label
    other_images = read_data(data, options, label, _print_message).images if data else []

    from plugin.learning.candidates import train_candidate

    model, evaluation = train_candidate(
        installation,
        get_operator(),
        build_training_config(options),
        other_images,
        evaluate=evaluate,
        evaluation_config=build_evaluation_config(options, report),
        progress=track_progress,
    )
    print_evaluation(evaluation)
    stdout.print(
        f"Its model card is {installation.models_directory / model.hash / 'docs' / 'README.md'}."
    )
    stdout.print(
        f"Candidate {model.id} ({model.hash[:12]}) is not active. Next: `antrum model compare "
        f"{model.id}`, then `antrum model activate {model.id}`."
    )


@app.command("evaluate")
def evaluate_model(
    context: typer.Context,
    data: DataArgument,
    bundle: Annotated[
        Path | None, typer.Option(help="Test this bundle, and do not cross-validate.")
    ] = None,
    attach: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Record the test in the bundle, passed or not."),
    ] = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="A directory for predictions, metrics and plots.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    labels: sheet.LabelsOption = None,
    id_column: sheet.IdColumnOption = None,
    label_column: sheet.LabelColumnOption = None,
    positive: sheet.PositiveOption = None,
    negative: sheet.NegativeOption = None,
    patient_column: sheet.PatientColumnOption = None,
    worksheet: sheet.WorksheetOption = None,
    sensitivity: SensitivityOption = None,
    specificity: SpecificityOption = None,
    subgroups: SubgroupsOption = None,
    compare: Annotated[
        Path | None,
        typer.Option(help="Another bundle, or the --out of an evaluation of the same patients."),
    ] = None,
    profile: ProfileOption = Profile.DEFAULT,
    epochs: EpochsOption = None,
    seed: SeedOption = 0,
    backbone: BackboneOption = None,
    sites: SitesOption = None,
    light: LightOption = None,
    whole_frame: WholeFrameOption = False,
) -> None:
    """Measure what a model does on patients that it has not seen."""
    from plugin.research import model, training

    console = stderr if as_json else stdout
    evaluation = training.evaluate(
        data,
        bundle=bundle,
        out=output_directory,
        attach=attach,
        on_message=lambda line: console.print(strip_control_characters(line)),
        progress=track_progress,
        **_get_options(context),
    )
    if as_json:
        print(evaluation.model_dump_json())
    else:
        print_evaluation(evaluation)
    if output_directory:
        console.print(f"Wrote the predictions, metrics and plots to {output_directory}.")
    if bundle:
        status = "validated" if model.load_model(bundle).validated else "for research only"
        hint = "The test is on its card." if attach else "--attach NAME records a test in it."
        console.print(f"The bundle is {status}. {hint}")


def _get_options(context: typer.Context) -> Options:
    """Return the command's parameters that are keyword arguments of the Python API."""
    from plugin.research.options import Options

    parameters = context.params.items()
    return cast(
        "Options", {name: value for name, value in parameters if name in Options.__optional_keys__}
    )


def _print_message(line: str) -> None:
    stdout.print(strip_control_characters(line))


@app.command("upgrade-bundle")
def upgrade_bundle(
    bundle: Annotated[Path, typer.Argument(help="A bundle of format 1, from Antrum 0.1.0.")],
    output_directory: Annotated[Path, typer.Option("--out", help="The directory to write to.")],
    sites: SitesOption = None,
    light: LightOption = None,
) -> None:
    """Copy a bundle into the current format, which MONAI runs without Antrum."""
    from monai_bundle.inference.manifest import Bundle
    from monai_bundle.training.packaging import upgrade

    source = Bundle.open(bundle)
    scope = source.manifest.scope.apply_options(sites, light)
    upgraded = upgrade.upgrade_bundle(source, output_directory, scope)
    stdout.print(f"Wrote {output_directory}. Its model hash is {upgraded.hash}.")
