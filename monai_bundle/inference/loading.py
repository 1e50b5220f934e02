"""Building components from this package's own inference.json, with MONAI's parser.

A bundle gives only validated parameters and weights. Its config and scripts are never evaluated,
so it cannot run code here, and a fix to this package reaches bundles of every format.
"""

import json
from pathlib import Path
from typing import Any

from monai.bundle.config_item import ComponentLocator
from monai.bundle.config_parser import ConfigParser
from monai.transforms import Compose
from pydantic import BaseModel, Field, ValidationError

from monai_bundle.core.constants import PAPER_INPUT_SIZE
from monai_bundle.core.errors import BundleError
from monai_bundle.inference.frame_classifier import FrameClassifier, load_shipped_classifier
from monai_bundle.inference.manifest import CONFIG_PATH, Bundle
from monai_bundle.inference.scope import Scope
from monai_bundle.inference.scorer import Scorer

PACKAGE_DIRECTORY = Path(__file__).parents[1]

_LOCATOR = ComponentLocator()  # shared, because each one inspects every module of MONAI


class NetworkParameters(BaseModel, frozen=True, strict=True):
    """The values of inference.json that differ between bundles. Format 1 has the first two."""

    input_size: int = Field(gt=0, le=8 * PAPER_INPUT_SIZE)
    wide: bool
    whole_frame: bool = False
    external_backbone: str | None = None


def read_network_parameters(bundle: Bundle) -> NetworkParameters:
    """Return the parameters in the bundle's config. Raises BundleError unless they are literal."""
    config_path = bundle.root / CONFIG_PATH
    try:
        return NetworkParameters.model_validate(json.loads(config_path.read_bytes()))
    except ValidationError as error:
        causes = (f"{'.'.join(map(str, each['loc']))}: {each['msg']}" for each in error.errors())
        raise BundleError(f"{config_path} is not valid: {'; '.join(causes)}.") from error
    except ValueError as error:
        raise BundleError(f"{config_path} is not valid JSON: {error}") from error


def load_scorer(bundle: Bundle) -> Scorer:
    """Return the bundle's scorer. Raises BundleError if the bundle has changed on disk."""
    scorer: Scorer = load_component(bundle, "scorer")
    return scorer


def load_component(bundle: Bundle, config_id: str) -> Any:
    """Return the component with the ID `config_id`, with the bundle's parameters and weights.

    Raises BundleError if the bundle has changed on disk since it was opened.
    """
    return load_components(bundle, config_id)[0]


def load_components(bundle: Bundle, *config_ids: str) -> list[Any]:
    """Return the result of `load_component` for each ID, hashing the bundle only once."""
    if Bundle.open(bundle.root).hash != bundle.hash:
        raise BundleError(f"{bundle.root} now holds another model. Restart to use it.")
    values = read_network_parameters(bundle).model_dump()
    if bundle.manifest.format == 1:
        values["frame_classifier"] = load_shipped_classifier()
    parser = _create_parser(bundle_root=str(bundle.root), manifest=bundle.manifest, **values)
    return [parser.get_parsed_content(config_id) for config_id in config_ids]


def build_preprocessing(classifier: FrameClassifier, scope: Scope, *, whole_frame: bool) -> Compose:
    """Return `preprocessing` without a bundle, for training. It includes each frame's overview."""
    parser = _create_parser(
        frame_classifier=classifier,
        scope=scope,
        overview=True,
        whole_frame=whole_frame,
        inferer=None,
        postprocessing=None,
    )
    preprocessing: Compose = parser.get_parsed_content("preprocessing")
    return preprocessing


def _create_parser(**values: object) -> ConfigParser:
    parser = ConfigParser()
    parser.locator = _LOCATOR
    parser.read_config(PACKAGE_DIRECTORY / CONFIG_PATH)
    # Passed as variables: MONAI would parse "@", "$" or "%" in a literal as its own syntax.
    parser.globals["values"] = values
    parser.update({name: f"$values[{name!r}]" for name in values})
    return parser
