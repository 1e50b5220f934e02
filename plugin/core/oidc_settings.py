"""The settings of single sign-on."""

from typing import Annotated, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, SecretStr, model_validator

from dicom_listener.config import ClientTlsConfig, StrictConfig
from plugin.core.addresses import is_loopback

CALLBACK_PATH = "/login/oidc/callback"


def validate_secure_url(url: str) -> str:
    """Return `url`. Raise ValueError unless it uses HTTPS, or HTTP on loopback."""
    parts = urlsplit(url)
    is_local = parts.scheme == "http" and is_loopback(parts.hostname or "")
    if not (is_local or (parts.scheme == "https" and parts.hostname)):
        raise ValueError(f"{url} must start with https://, unless its host is this machine")
    return url


_SecureUrl = Annotated[str, AfterValidator(validate_secure_url)]


class OidcConfig(StrictConfig):
    """The `[web.oidc]` table."""

    issuer: _SecureUrl
    client_id: str = Field(min_length=1)
    client_secret: SecretStr | None = None
    redirect_url: _SecureUrl
    scope: str = "openid profile groups"
    groups_claim: str = "groups"
    admin_groups: frozenset[str] = frozenset()
    reviewer_groups: frozenset[str] = frozenset()
    blind_groups: frozenset[str] = frozenset()
    tls: ClientTlsConfig | None = None

    @model_validator(mode="after")
    def _validate_values(self) -> Self:
        if urlsplit(self.redirect_url).path != CALLBACK_PATH:
            raise ValueError(f"redirect_url must be the console's address with {CALLBACK_PATH}")
        if "openid" not in self.scope.split():
            raise ValueError("scope must include openid")
        if not (self.admin_groups or self.reviewer_groups or self.blind_groups):
            raise ValueError("admin_groups, reviewer_groups or blind_groups must name a group")
        return self
