"""The stored models and the state of the labels, for display."""

from dataclasses import dataclass

from monai_bundle.core.constants import ATROPHY_LABEL
from monai_bundle.inference.manifest import Finding, Manifest
from plugin import registry
from plugin.core.errors import NotFoundError
from plugin.database.tables import StoredModel
from plugin.learning.training_set import count_missing_patients
from plugin.reports.wording import format_count
from plugin.storage.installation import Installation


@dataclass(frozen=True)
class CatalogueEntry:
    """A stored model. `manifest` is None if its files are damaged."""

    model: StoredModel
    manifest: Manifest | None


@dataclass(frozen=True)
class ModelCatalogue:
    """All stored models, and their activation."""

    entries: dict[str, CatalogueEntry]
    """By hash, newest first."""
    state: registry.ActivationState

    @property
    def active_entry(self) -> CatalogueEntry | None:
        return self.entries.get(self.state.active_hash or "")

    @property
    def previous_entry(self) -> CatalogueEntry | None:
        """The model that a rollback would restore."""
        return self.entries.get(self.state.previous_hash or "")

    @property
    def finding(self) -> Finding:
        """The active model's finding, or atrophy if that model is absent or damaged."""
        manifest = self.active_entry.manifest if self.active_entry else None
        return manifest.finding if manifest else Finding.from_label(ATROPHY_LABEL)

    def get_entry(self, model_id: int) -> CatalogueEntry:
        """Return the entry of the model with `model_id`, or raise NotFoundError."""
        for entry in self.entries.values():
            if entry.model.id == model_id:
                return entry
        raise NotFoundError(f"There is no model number {model_id}.")


def read_catalogue(installation: Installation) -> ModelCatalogue:
    """Return the catalogue. A damaged model is not an error."""
    with installation.database.begin_read() as session:
        models, state = registry.list_models(session), registry.get_activation_state(session)
    entries = {
        model.hash: CatalogueEntry(model, registry.find_manifest(installation, model.hash))
        for model in reversed(models)
    }
    return ModelCatalogue(entries, state)


def describe_missing_labels(installation: Installation, finding: Finding) -> str | None:
    """Return a sentence on the patients that training still needs, or None if it has enough."""
    with installation.database.begin_read() as session:
        missing_counts = count_missing_patients(installation, session, finding.label)
    needs = " and ".join(
        format_count(count, f"more {outcome} patient") for outcome, count in missing_counts.items()
    )
    return f"Training needs {needs}, not counting those held out." if needs else None
