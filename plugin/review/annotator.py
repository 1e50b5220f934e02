"""Who labels single frames through the API, and what they may see and do."""

from dataclasses import dataclass
from typing import Self

from plugin.core.errors import PermissionDeniedError
from plugin.core.events import Principal
from plugin.database.tables import User


@dataclass(frozen=True)
class Annotator:
    """A user, or a label token. The defaults are those of a token."""

    principal: Principal
    blind: bool = False
    can_train: bool = True

    @classmethod
    def from_user(cls, user: User) -> Self:
        """Return the annotator with the permissions of `user`."""
        return cls(user.principal, blind=user.blind, can_train=user.is_admin)

    def require_unblinded(self, resource: str) -> None:
        """Raise PermissionDeniedError if blind. `resource` names what would reveal a prediction."""
        if self.blind:
            raise PermissionDeniedError(f"A blind reviewer has no access to {resource}.")

    def require_training_permission(self) -> None:
        """Raise PermissionDeniedError unless `can_train` is set."""
        if not self.can_train:
            raise PermissionDeniedError("Only an admin may train a candidate.")
