"""Models for the settings that describe the DICOM server, its peers and TLS."""

import ssl
from pathlib import Path
from typing import Annotated, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    HttpUrl,
    IPvAnyNetwork,
    SecretStr,
    ValidationInfo,
    model_validator,
)


class StrictConfig(BaseModel, extra="forbid"):
    """Base class for a table of the settings file. An unknown setting is a validation error."""


def _validate_ae_title(ae_title: str) -> str:
    ae_title = ae_title.strip()
    is_printable_ascii = ae_title.isascii() and ae_title.isprintable()
    if not (0 < len(ae_title) <= 16 and is_printable_ascii) or "\\" in ae_title:
        raise ValueError(
            f"an AE title has 1 to 16 ASCII characters and no backslash; got {ae_title!r}"
        )
    return ae_title


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Return `path` made absolute, relative to "directory" in the validation context."""
    return Path((info.context or {}).get("directory", ".")).absolute() / path.expanduser()


def _validate_file_exists(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path} does not exist")
    return path


def _validate_character_set(character_set: str) -> str:
    from pydicom.charset import python_encoding  # not at start-up: `antrum --help` must be quick

    if not character_set or not set(character_set.split("\\")) <= set(python_encoding):
        raise ValueError(
            f'{character_set!r} is not a Specific Character Set, such as "ISO_IR 100" or "GB18030"'
        )
    return character_set


CharacterSet = Annotated[str, AfterValidator(_validate_character_set)]
AeTitle = Annotated[str, AfterValidator(_validate_ae_title)]
Port = Annotated[int, Field(ge=0, le=65535)]
SettingsPath = Annotated[Path, AfterValidator(_resolve_path)]
SettingsFile = Annotated[SettingsPath, AfterValidator(_validate_file_exists)]


class ServerTlsConfig(StrictConfig):
    """The PEM files of a TLS server."""

    certificate: SettingsFile
    key: SettingsFile
    trusted: SettingsFile | None = None
    """CA certificates. If set, every client must present a certificate that one of them signed."""

    def create_ssl_context(self) -> ssl.SSLContext:
        """Return a new server-side context. Raises OSError if a file cannot be loaded."""
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(self.certificate, self.key, password="")
        if self.trusted:
            context.load_verify_locations(self.trusted)
            context.verify_mode = ssl.CERT_REQUIRED
        return context

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        _validate_tls_files(self)
        return self


class ClientTlsConfig(StrictConfig):
    """The PEM files of a TLS client."""

    trusted: SettingsFile | None = None
    """CA certificates. The default is the system's trust store."""
    certificate: SettingsFile | None = None
    key: SettingsFile | None = None

    def create_ssl_context(self) -> ssl.SSLContext:
        """Return a new client-side context. Raises OSError if a file cannot be loaded."""
        context = ssl.create_default_context(cafile=self.trusted)
        disable_strict_x509(context)
        if self.certificate:
            context.load_cert_chain(self.certificate, self.key, password="")
        return context

    @model_validator(mode="after")
    def _validate_files(self) -> Self:
        _validate_tls_files(self)
        return self


def disable_strict_x509(context: ssl.SSLContext) -> None:
    """Make `context` accept the certificates that OpenSSL accepts by default.

    Python's strict mode rejects a CA without a key usage extension, which `openssl req -x509`
    omits. Signatures, validity periods, CA constraints and host names are still verified.
    """
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT


def _validate_tls_files(tls: ServerTlsConfig | ClientTlsConfig) -> None:
    try:
        tls.create_ssl_context()
    except OSError as error:
        raise ValueError(
            f"the files are not PEM certificates with a matching, unencrypted key ({error})"
        ) from error


class DicomServerConfig(StrictConfig):
    """The DICOM server's address, access rules and limits."""

    ae_title: AeTitle = "ANTRUM"
    host: str = "127.0.0.1"
    port: Port = 11112
    allowed_callers: tuple[AeTitle, ...] = ()
    caller_addresses: dict[AeTitle, tuple[IPvAnyNetwork, ...]] = {}
    caller_character_sets: dict[str, CharacterSet] = {}
    """By AE title or token name: the Specific Character Set of objects that declare none."""
    tls: ServerTlsConfig | None = None
    max_associations: int = Field(default=64, ge=1, le=400)
    max_object_megabytes: int = Field(default=1024, ge=1)
    timeout_seconds: float = Field(default=60, gt=0)

    @property
    def max_object_bytes(self) -> int:
        """The size limit of one received object, in bytes."""
        return self.max_object_megabytes * 2**20


class OAuthConfig(StrictConfig):
    """A client of an OAuth 2.0 authorisation server, for the client credentials grant."""

    token_url: HttpUrl
    client_id: str = Field(min_length=1)
    client_secret: SecretStr
    scope: str | None = None
    audience: str | None = None
    tls: ClientTlsConfig | None = None
    """For `token_url`. The default is the `tls` of the peer."""

    @model_validator(mode="after")
    def _validate_token_url(self) -> Self:
        if self.token_url.username or self.token_url.password:
            raise ValueError("give client_id and client_secret as settings, not in token_url")
        if self.tls and self.token_url.scheme != "https":
            raise ValueError("tls requires a token_url that starts with https")
        return self


class PeerConfig(StrictConfig):
    """A remote system, reached by DIMSE (ae_title, host and port) or by DICOMweb (url)."""

    ae_title: AeTitle | None = None
    host: str | None = None
    port: Port | None = None
    url: HttpUrl | None = None
    token: SecretStr | None = None
    username: str | None = None
    password: SecretStr | None = None
    oauth: OAuthConfig | None = None
    tls: ClientTlsConfig | None = None
    timeout_seconds: float = Field(default=30, gt=0)

    def _validate_address(self) -> None:
        dimse_settings = (self.ae_title, self.host, self.port)
        if any(dimse_settings) if self.url else not all(dimse_settings):
            raise ValueError("give either ae_title, host and port, or a url")

    @model_validator(mode="after")
    def _validate_protocol(self) -> Self:
        self._validate_address()
        if not self.url and (self.token or self.username or self.password or self.oauth):
            raise ValueError("token, username, password and oauth require a url")
        if self.oauth and (self.token or self.username or self.password):
            raise ValueError("oauth cannot be combined with token, username or password")
        if self.url and (self.url.username or self.url.password):
            raise ValueError("give username and password as settings, not in the url")
        if self.url and self.tls and self.url.scheme != "https":
            raise ValueError("tls requires a url that starts with https")
        return self

    @property
    def address(self) -> str:
        """The URL, or "AE_TITLE at host:port", for use in messages."""
        if self.url:
            return str(self.url)
        return " at ".join(filter(None, (self.ae_title, f"{self.host}:{self.port}")))
