"""The settings file. docs/settings.md describes each setting."""

import difflib
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import Field, SecretStr, ValidationError, model_validator

from dicom_listener.config import (
    ClientTlsConfig,
    DicomServerConfig,
    PeerConfig,
    Port,
    ServerTlsConfig,
    SettingsPath,
    StrictConfig,
)
from plugin.core.addresses import is_loopback
from plugin.core.errors import ApplicationError
from plugin.core.interface_settings import AdtConfig, AtnaConfig
from plugin.core.oidc_settings import OidcConfig
from plugin.core.record_settings import FHIR_SETTINGS, HL7_SETTINGS, RecordOptions
from plugin.core.result_types import ResultType


class ListenerConfig(DicomServerConfig):
    """The `[listener]` table."""

    quiet_seconds: float = Field(default=300, gt=0, le=7 * 86400)
    """The inactivity timeout after which a study is considered complete."""

    @model_validator(mode="after")
    def _validate_caller_addresses(self) -> Self:
        if unknown_ae_titles := set(self.caller_addresses) - set(self.allowed_callers):
            raise ValueError(
                f"caller_addresses names {min(unknown_ae_titles)}, who is not in allowed_callers"
            )
        return self


class DestinationConfig(PeerConfig, RecordOptions):
    """One `[[destinations]]` table."""

    name: str = ""
    protocol: Literal["dicom", "hl7", "fhir"] = "dicom"
    preliminary: bool | None = None
    """Whether unsigned results are sent. The default is true for DICOM only."""
    senders: tuple[str, ...] = ()
    """If not empty, only the results of studies from these senders are delivered."""
    storage_commitment: bool = False
    commitment_seconds: float = Field(default=600, gt=0)
    rejection_notes: bool = False

    @property
    def key(self) -> str:
        """The identifier in the outbox, which does not change with the host or port."""
        return self.name or self.ae_title or self.address

    @property
    def is_record(self) -> bool:
        """Whether it is a patient record system, and so gets no DICOM objects."""
        return self.protocol != "dicom"

    @property
    def accepts_preliminary(self) -> bool:
        return not self.is_record if self.preliminary is None else self.preliminary

    def _validate_address(self) -> None:
        if self.protocol == "dicom":
            super()._validate_address()
        elif self.protocol == "hl7":
            if self.url or self.ae_title or not (self.host and self.port):
                raise ValueError('protocol = "hl7" needs host and port, and no ae_title or url')
        elif not self.url or self.ae_title or self.host or self.port:
            raise ValueError('protocol = "fhir" needs a url, and no ae_title, host or port')

    @model_validator(mode="after")
    def _validate_protocol_settings(self) -> Self:
        dicom_settings = {"storage_commitment", "commitment_seconds", "rejection_notes"}
        inapplicable = {
            "dicom": set(RecordOptions.model_fields),
            "hl7": dicom_settings | FHIR_SETTINGS,
            "fhir": dicom_settings | HL7_SETTINGS,
        }[self.protocol]
        if names := self.model_fields_set & inapplicable:
            raise ValueError(f'{min(names)} does not apply to protocol = "{self.protocol}"')
        return self

    @model_validator(mode="after")
    def _validate_storage_commitment(self) -> Self:
        if self.url and self.storage_commitment:
            raise ValueError("storage_commitment needs ae_title, host and port")
        return self


class RoutingRule(StrictConfig):
    """One `[[routing]]` table. Patterns may contain * and ?, and are case-insensitive."""

    action: Literal["ignore", "analyse", "decide"]
    caller: str = "*"
    modality: str = "*"
    body_part: str = "*"
    description: str = "*"


class ResultsConfig(StrictConfig):
    """The `[results]` table, with one flag for each ResultType."""

    text: bool = True
    outlines: bool = True
    sheet: bool = True
    pdf: bool = False

    @property
    def enabled_types(self) -> list[ResultType]:
        return [result_type for result_type in ResultType if getattr(self, result_type)]


class WebConfig(StrictConfig):
    """The `[web]` table."""

    host: str = "127.0.0.1"
    port: Port = 8080
    idle_minutes: float | None = Field(default=None, gt=0, le=600)
    signing_login_minutes: float | None = Field(default=None, gt=0, le=600)
    oidc: OidcConfig | None = None
    tls: ServerTlsConfig | None = None


class ScoringConfig(StrictConfig):
    """The `[scoring]` table."""

    workers: int | None = Field(default=None, ge=1)
    timeout_seconds: float = Field(default=300, gt=0)
    cluster: str | None = Field(default=None, pattern=r"^(tcp|tls)://.+:\d+$")
    cluster_tls: ClientTlsConfig | None = None

    @model_validator(mode="after")
    def _validate_cluster_security(self) -> Self:
        url = urlsplit(self.cluster or "")
        if url.scheme == "tcp" and not is_loopback(url.hostname or ""):
            raise ValueError("a cluster on other machines needs a tls:// address and cluster_tls")
        if (url.scheme == "tls") != bool(self.cluster_tls):
            raise ValueError("cluster_tls must be set if and only if cluster is a tls:// address")
        if self.cluster_tls and not (self.cluster_tls.trusted and self.cluster_tls.certificate):
            raise ValueError("cluster_tls needs trusted and certificate: Dask checks no host name")
        return self


class Settings(StrictConfig):
    """The validated content of a settings file."""

    data_dir: SettingsPath
    bundle: SettingsPath | None = None
    database_url: SecretStr | None = None
    institution: str = Field(default="", max_length=64, pattern=r"^[^\\\x00-\x1f]*$")
    retention_days: float | None = Field(default=None, gt=0, le=36500)
    keep_free_megabytes: int = Field(default=500, ge=0)
    max_images_per_study: int = Field(default=2000, ge=1)
    listener: ListenerConfig = ListenerConfig()
    destinations: tuple[DestinationConfig, ...] = ()
    routing: tuple[RoutingRule, ...] = ()
    adt: AdtConfig | None = None
    atna: AtnaConfig | None = None
    results: ResultsConfig = ResultsConfig()
    scoring: ScoringConfig = ScoringConfig()
    web: WebConfig = WebConfig()

    @model_validator(mode="after")
    def _validate_unique_keys(self) -> Self:
        for key, count in Counter(destination.key for destination in self.destinations).items():
            if count > 1:
                raise ValueError(f"two destinations are called {key}; give each a name of its own")
        return self


def load_settings(path: Path) -> Settings:
    """Return the settings in the TOML file `path`, or raise ApplicationError.

    Relative paths in the file are resolved against its directory.
    """
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
        return Settings.model_validate(values, context={"directory": path.parent})
    except OSError as error:
        raise ApplicationError(f"Cannot read {path}: {error.strerror}.") from error
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise ApplicationError(f"{path} is not TOML in UTF-8: {error}") from error
    except ValidationError as error:
        messages = "".join(f"\n  {_format_validation_error(details)}" for details in error.errors())
        # Not chained, because the ValidationError quotes secrets.
        raise ApplicationError(f"{path} has invalid settings:{messages}") from None


def _format_validation_error(error: Any) -> str:
    """Return one line that names the setting of a pydantic error, and what is invalid."""
    location = error["loc"]
    parts = (f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)
    setting = "".join(parts)[1:]
    if error["type"] != "extra_forbidden":
        return f"{setting or 'settings'}: {error['msg'].removeprefix('Value error, ')}"
    schema = Settings.model_json_schema()
    known_names = {
        name
        for definition in (schema, *schema["$defs"].values())
        for name in definition.get("properties", ())
    }
    if location[-1] in known_names:
        return f"{setting}: this setting belongs under another heading"
    close_matches = difflib.get_close_matches(location[-1].lower(), known_names, n=1)
    suggestion = f"; did you mean {close_matches[0]}?" if close_matches else ""
    return f"{setting}: no such setting{suggestion}"
