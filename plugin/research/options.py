"""The keyword arguments that `train` and `evaluate` share. Each is an option of the commands."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from monai_bundle.core.errors import DataError
from monai_bundle.training.config import EvaluationConfig, Profile, TrainingConfig
from monai_bundle.training.data.label_sheet import LabelSheetConfig
from plugin.research.results import StrPath

type Values = str | Iterable[str | int]


class Options(TypedDict, total=False):
    """None is the same as leaving an argument out. A list may also be one comma-separated text."""

    labels: StrPath | None
    """A CSV or .xlsx sheet with one row for each patient or exam."""
    id_column: str | None
    label_column: str | None
    positive: Values | None
    negative: Values | None
    patient_column: str | None
    worksheet: str | None

    profile: str | None
    epochs: int | None
    seed: int | None
    backbone: StrPath | None
    sites: Values | None
    light: str | None
    whole_frame: bool | None

    sensitivity: float | None
    specificity: float | None
    subgroups: Values | None
    compare: StrPath | None
    """Another bundle, or the output directory of another evaluation of the same patients."""


def check_option_names(function_name: str, options: Mapping[str, Any]) -> None:
    """Raise TypeError for a name that is not in Options, as Python does for other functions."""
    if unknown_names := options.keys() - Options.__optional_keys__:
        raise TypeError(
            f"{function_name}() got an unexpected keyword argument {min(unknown_names)!r}"
        )


def build_sheet_config(options: Options) -> LabelSheetConfig | None:
    return LabelSheetConfig.from_options(
        options.get("labels"),
        options.get("id_column"),
        options.get("label_column"),
        options.get("positive"),
        options.get("negative"),
        options.get("patient_column"),
        options.get("worksheet"),
    )


def build_training_config(options: Options) -> TrainingConfig:
    """Return the options that affect the model. Raises DataError for an invalid one."""
    profile = options.get("profile") or Profile.DEFAULT
    epochs, seed = options.get("epochs"), options.get("seed") or 0
    if profile not in Profile:
        raise DataError(f"profile is {profile!r}. It must be one of: {', '.join(Profile)}.")
    if min(epochs or 0, seed) < 0:
        raise DataError(f"epochs is {epochs} and seed is {seed}. Neither may be negative.")
    sites = _list_values(options.get("sites"))
    return TrainingConfig(
        Profile(profile),
        epochs,
        seed,
        options.get("backbone"),
        None if sites is None else ",".join(sites),
        options.get("light"),
        whole_frame=bool(options.get("whole_frame")),
    )


def build_evaluation_config(options: Options, output_directory: StrPath | None) -> EvaluationConfig:
    return EvaluationConfig(
        output_directory=Path(output_directory) if output_directory else None,
        sensitivity=options.get("sensitivity"),
        specificity=options.get("specificity"),
        subgroups=_list_values(options.get("subgroups")),
        compare=Path(path) if (path := options.get("compare")) else None,
    )


def _list_values(values: Values | int | None) -> tuple[str, ...] | None:
    if values is None:
        return None
    items = str(values).split(",") if isinstance(values, str | int) else values
    return tuple(str(item).strip() for item in items)
