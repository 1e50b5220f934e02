"""The `[adt]` and `[atna]` tables of the settings file."""

from typing import Literal

from pydantic import Field, IPvAnyNetwork, field_validator

from dicom_listener.config import ClientTlsConfig, Port, ServerTlsConfig, StrictConfig

HL7_CODECS = {
    "ASCII": "ascii",
    "ISO IR6": "ascii",
    "UNICODE UTF-8": "utf-8",
    **{f"8859/{part}": f"iso8859-{part}" for part in (*range(1, 10), 15)},
    "GB 18030-2000": "gb18030",
    "BIG-5": "big5",
    "KS X 1001": "euc_kr",
    "ISO IR14": "shift_jis",
    "ISO IR87": "iso2022_jp_ext",
    "ISO IR159": "iso2022_jp_ext",
}
"""Python's codec for each supported value of MSH-18 (HL7 table 0211)."""


class AdtConfig(StrictConfig):
    """The `[adt]` table."""

    host: str = "127.0.0.1"
    port: Port = 2575
    allowed_addresses: tuple[IPvAnyNetwork, ...] = Field(min_length=1)
    assigning_authority: str
    identifier_types: tuple[str, ...] = ("MR", "PI", "PT", "")
    issuers: tuple[str, ...] | None = None
    processing_id: Literal["P", "T", "D"] = "P"
    character_set: str = "UNICODE UTF-8"
    max_message_kilobytes: int = Field(default=1024, ge=1, le=16384)
    max_connections: int = Field(default=16, ge=1, le=64)
    timeout_seconds: float = Field(default=30, gt=0, le=3600)
    idle_seconds: float = Field(default=3600, gt=0, le=7 * 86400)
    tls: ServerTlsConfig | None = None

    @field_validator("character_set")
    @classmethod
    def _validate_character_set(cls, name: str) -> str:
        if name not in HL7_CODECS:
            raise ValueError(f"{name!r} is not one of: {', '.join(HL7_CODECS)}")
        return name

    @property
    def dicom_issuers(self) -> tuple[str, ...]:
        """The values of Issuer of Patient ID that stand for `assigning_authority`."""
        return (self.assigning_authority, "") if self.issuers is None else self.issuers


class AtnaConfig(StrictConfig):
    """The `[atna]` table."""

    host: str = Field(min_length=1)
    port: Port = 6514
    source_id: str | None = Field(default=None, min_length=1, max_length=64)
    timeout_seconds: float = Field(default=30, gt=0, le=3600)
    tls: ClientTlsConfig = ClientTlsConfig.model_construct()

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"
