"""A trained bundle, loaded for prediction."""

from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from monai_bundle.core.errors import DataError
from monai_bundle.inference.evidence import EvidenceLevel
from monai_bundle.inference.manifest import Bundle
from plugin.research.results import PredictedFrame, PredictedStudy, Results, StrPath

if TYPE_CHECKING:
    from monai_bundle.inference.scorer import Scorer

type Paths = StrPath | Iterable[StrPath]


class Model:
    """A model from `load_model`. Its methods take a file, a directory or several of them."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle = bundle

    def __repr__(self) -> str:
        status = "validated" if self.validated else "research only"
        return f"<Model {self.hash[:12]}: {self.finding}, {status}>"

    @property
    def hash(self) -> str:
        """The SHA-256 by which reports and the audit log name it."""
        return self._bundle.hash

    @property
    def finding(self) -> str:
        """The name of what it detects."""
        return self._bundle.manifest.finding.name

    @property
    def validated(self) -> bool:
        """Whether it has passed a test on other patients. Otherwise it is for research only."""
        return self._bundle.manifest.validated

    @property
    def evidence_level(self) -> EvidenceLevel:
        return self._bundle.manifest.evidence_level

    def predict(self, paths: Paths, *, heat_maps: StrPath | None = None) -> Results[PredictedFrame]:
        """Return the result of each frame, judged alone. `heat_maps` is a directory to save to."""
        return Results(self.iter_frames(paths, heat_maps=heat_maps), PredictedFrame)

    def predict_studies(
        self, paths: Paths, *, heat_maps: StrPath | None = None
    ) -> Results[PredictedStudy]:
        """Return the conclusion for each exam, as the service would give it."""
        return Results(self.iter_studies(paths, heat_maps=heat_maps), PredictedStudy)

    def iter_frames(
        self, paths: Paths, *, heat_maps: StrPath | None = None
    ) -> Iterator[PredictedFrame]:
        """Yield the results of `predict` as they are computed."""
        from monai_bundle.inference.predict import predict_files

        files, directory = _list_files(paths), Path(heat_maps) if heat_maps else None
        for path, result in predict_files(self._scorer, files, directory):
            yield PredictedFrame(path=path, **dict(result))

    def iter_studies(
        self, paths: Paths, *, heat_maps: StrPath | None = None
    ) -> Iterator[PredictedStudy]:
        """Yield the results of `predict_studies` as they are computed."""
        from monai_bundle.inference.predict import predict_studies

        files, directory = _list_files(paths), Path(heat_maps) if heat_maps else None
        for study, result in predict_studies(self._scorer, files, directory):
            yield PredictedStudy(study=study, **dict(result))

    @cached_property
    def _scorer(self) -> Scorer:
        from monai_bundle.inference.loading import load_scorer

        return load_scorer(self._bundle)


def load_model(path: StrPath) -> Model:
    """Return the model in the bundle directory `path`. It runs no code from the bundle."""
    return Model(Bundle.open(Path(path)))


def _list_files(paths: Paths) -> list[Path]:
    from monai_bundle.inference.predict import expand_paths

    files = expand_paths(map(Path, [paths] if isinstance(paths, str | Path) else paths))
    if not files:
        raise DataError("No path was given.")
    return files
