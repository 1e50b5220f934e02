"""The base class of the schemas that a bundle stores as JSON."""

from typing import Any, Self

from pydantic import BaseModel, ValidationInfo, model_validator

_STORED_CONTEXT = {"stored": True}


class StoredSchema(
    BaseModel, frozen=True, extra="forbid", serialize_by_alias=True, validate_by_name=True
):
    """A schema whose stored keys are the fields' aliases, or their names where they have none.

    Defaults and the names of aliased fields apply to construction in code, never to stored data.
    """

    @classmethod
    def from_stored(cls, values: object) -> Self:
        """Return the validated `values`. A missing or unknown key at any depth is an error."""
        return cls.model_validate(values, context=_STORED_CONTEXT)

    @model_validator(mode="before")
    @classmethod
    def _check_stored_keys(cls, values: Any, info: ValidationInfo) -> Any:
        if info.context == _STORED_CONTEXT and isinstance(values, dict):
            fields = cls.model_fields.items()
            keys = [
                field.serialization_alias or name for name, field in fields if not field.exclude
            ]
            errors = [f"missing key {key!r}" for key in keys if key not in values]
            errors += [f"unknown key {key!r}" for key in values if key not in keys]
            if errors:
                raise ValueError(", ".join(errors))
        return values
