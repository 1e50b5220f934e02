"""What a frame shows: its anatomical site and its light mode."""

from enum import StrEnum

from pydantic import BaseModel


class Site(StrEnum):
    """An anatomical site. The values are stored, and shown to clinicians."""

    OESOPHAGUS = "oesophagus"
    ANTRUM = "antrum"
    """With the pylorus and the incisura."""
    CORPUS = "corpus"
    """With the fundus and the cardia."""
    STOMACH = "stomach"
    """The stomach, where the part is uncertain."""
    DUODENUM = "duodenum"
    COLON = "colon"
    """Everything that a colonoscopy shows, from the terminal ileum to the rectum."""


STOMACH_PARTS = (Site.ANTRUM, Site.CORPUS)
STOMACH_SITES = (*STOMACH_PARTS, Site.STOMACH)


class Light(StrEnum):
    """The light modes that a bundle distinguishes."""

    WHITE = "white"
    ENHANCED = "enhanced"


class ImagingMode(StrEnum):
    """The light modes that the frame classifier distinguishes, as shown to clinicians."""

    WHITE = "white light"
    NARROW_BAND = "narrow-band light"
    DYE = "dye"

    @property
    def light(self) -> Light:
        return Light.WHITE if self is ImagingMode.WHITE else Light.ENHANCED


class FrameClassification(BaseModel, frozen=True, extra="forbid"):
    """The frame classifier's result for one frame. The field names are stored."""

    site: Site
    """Of the frame alone, until `resolve_sites` has replaced it with the site within its study."""
    upper_site: Site
    """The site if the frame is part of a gastroscopy."""
    colon_probability: float
    """The probability of the colon against the organ of `upper_site`."""
    mode: ImagingMode
