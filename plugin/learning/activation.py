"""Changing the active model, after checking that the next one is intact and loads."""

from collections.abc import Callable

from monai_bundle.core.errors import BundleError
from monai_bundle.inference.manifest import Bundle
from plugin import registry
from plugin.core.events import Principal
from plugin.storage.installation import Installation

ModelLoader = Callable[[Bundle], None]
"""Loads a bundle as scoring would, or raises BundleError."""


def activate_model(
    installation: Installation,
    model_hash: str,
    principal: Principal,
    load_model: ModelLoader,
    expected_activation_id: int | None = None,
) -> None:
    """Activate the stored model with `model_hash`.

    Raises ConflictError if `expected_activation_id` is given and is not the latest activation.
    """
    bundle = _verify_model(installation, model_hash, load_model)
    registry.activate_model(installation, bundle, principal, expected_activation_id)


def roll_back_model(
    installation: Installation,
    principal: Principal,
    load_model: ModelLoader,
    expected_activation_id: int | None = None,
) -> Bundle | None:
    """Undo the last activation, and return the bundle now active. See `activate_model`."""
    with installation.database.begin_read() as session:
        state = registry.get_activation_state(session)
    if state.previous_hash:
        _verify_model(installation, state.previous_hash, load_model)
    if expected_activation_id is None:
        expected_activation_id = state.activation_id
    return registry.roll_back_activation(installation, principal, expected_activation_id)


def _verify_model(installation: Installation, model_hash: str, load_model: ModelLoader) -> Bundle:
    bundle = registry.get_bundle(installation, model_hash)
    # A running service caches bundles, so the files may have changed since it opened them.
    if not registry.is_intact_bundle(bundle.root):
        raise BundleError(
            f"The files in {bundle.root} are damaged. Add the bundle again with `antrum model add`."
        )
    load_model(bundle)
    return bundle
