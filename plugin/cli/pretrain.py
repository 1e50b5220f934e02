"""Commands that train the networks that bundles are built on."""

from pathlib import Path
from typing import Annotated

import typer

from plugin.cli.model import SeedOption
from plugin.cli.output import stderr, stdout, strip_control_characters, track_progress
from plugin.core.errors import ApplicationError

app = typer.Typer()


@app.command("pretrain")
def pretrain_backbone(
    directory: Annotated[Path, typer.Argument(help="Unlabelled endoscopy frames.")],
    weights: Annotated[Path, typer.Option("--out", help="The .safetensors file to write.")],
    steps: Annotated[int, typer.Option(min=1)] = 4000,
    batch_size: Annotated[int, typer.Option(min=2)] = 64,
    reuse: Annotated[
        int, typer.Option(min=1, help="Training steps for each batch that the teacher computes.")
    ] = 8,
    teacher: Annotated[
        str, typer.Option(help="A DINOv2 model on Hugging Face, its directory, or a backbone file.")
    ] = "facebook/dinov2-small",
    start: Annotated[Path | None, typer.Option(help="Start from this backbone file.")] = None,
    prune: Annotated[
        Path | None, typer.Option(help="Start from this wide backbone file, pruned to narrow.")
    ] = None,
    wide: Annotated[
        bool, typer.Option("--wide", help="The paper's network, which is slower.")
    ] = False,
    seed: SeedOption = 0,
) -> None:
    """Distil a backbone from DINOv2 or another backbone. Uses a CUDA GPU if there is one."""
    _prepare_output_path(weights)

    from monai_bundle.inference.predict import expand_paths
    from monai_bundle.pretraining import pretrain

    frames = pretrain.sample_frames(
        expand_paths([directory]), lambda message: stderr.print(strip_control_characters(message))
    )
    loss = pretrain.pretrain_backbone(
        frames,
        weights,
        teacher_name=teacher,
        steps=steps,
        batch_size=batch_size,
        reuse=reuse,
        start=start,
        prune=prune,
        wide=wide,
        seed=seed,
        progress=track_progress,
    )
    stdout.print(f"Wrote {weights}. Final loss {loss:.3f}; 2 is chance level.")


@app.command("pretrain-sites")
def pretrain_frame_classifier(
    directory: Annotated[Path, typer.Argument(help="The unpacked download of GastroVision.")],
    output_path: Annotated[Path, typer.Option("--out", help="The directory for the graphs.")],
    test_split: Annotated[
        Path | None, typer.Option(help="GastroVision's Split/test.csv, whose frames are left out.")
    ] = None,
    gastric: Annotated[
        Path | None, typer.Option(help="White-light stomach frames from another centre.")
    ] = None,
    steps: Annotated[int, typer.Option(min=1)] = 3000,
    seed: SeedOption = 0,
) -> None:
    """Train the classifier of each frame's site and light. Uses a CUDA GPU if there is one."""
    _prepare_output_path(output_path)

    from monai_bundle.pretraining.frame_classifier.dataset import list_training_frames
    from monai_bundle.pretraining.frame_classifier.train import train_frame_classifier

    frames = list_training_frames(directory, test_split, gastric)
    frame_count = train_frame_classifier(
        frames, output_path, steps=steps, seed=seed, progress=track_progress
    )
    stdout.print(f"Wrote {output_path}, from {frame_count} of {len(frames)} frames.")


@app.command("pretrain-text")
def pretrain_text_detector(
    directories: Annotated[list[Path], typer.Argument(help="Frames with no text in their middle.")],
    weights: Annotated[Path, typer.Option("--out", help="The .safetensors file to write.")],
    steps: Annotated[int, typer.Option(min=20)] = 2500,
    seed: SeedOption = 0,
) -> None:
    """Train the detector of burned-in text that `antrum export` uses."""
    _prepare_output_path(weights)

    from monai_bundle.inference.predict import expand_paths
    from monai_bundle.pretraining.text_detector.train import train_text_detector
    from plugin.reports.typesetting import CJK_FONT_PATH

    paths = expand_paths(directories)
    train_text_detector(
        paths, CJK_FONT_PATH, weights, steps=steps, seed=seed, progress=track_progress
    )
    stdout.print(f"Wrote {weights}.")


def _prepare_output_path(path: Path) -> None:
    if path.exists():
        raise ApplicationError(f"{path} already exists. Choose another name, or remove it first.")
    path.parent.mkdir(parents=True, exist_ok=True)
