"""Antrum's public Python API. Importing it loads neither torch nor MONAI. See docs/python.md."""

from importlib import import_module
from typing import TYPE_CHECKING

from monai_bundle.core.errors import AntrumError
from plugin import __version__

if TYPE_CHECKING:
    from monai_bundle.core.results import Outcome
    from monai_bundle.training.evaluation.validation import Evaluation
    from plugin.research.model import Model, load_model
    from plugin.research.results import PredictedFrame, PredictedStudy, Results
    from plugin.research.training import evaluate, train

__all__ = [
    "AntrumError",
    "Evaluation",
    "Model",
    "Outcome",
    "PredictedFrame",
    "PredictedStudy",
    "Results",
    "__version__",
    "evaluate",
    "load_model",
    "train",
]

_MODULES = {
    "Evaluation": "monai_bundle.training.evaluation.validation",
    "Outcome": "monai_bundle.core.results",
    **dict.fromkeys(("Model", "load_model"), "plugin.research.model"),
    **dict.fromkeys(("PredictedFrame", "PredictedStudy", "Results"), "plugin.research.results"),
    **dict.fromkeys(("evaluate", "train"), "plugin.research.training"),
}

if not TYPE_CHECKING:  # so that a type checker reports a misspelt name

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'antrum' has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
