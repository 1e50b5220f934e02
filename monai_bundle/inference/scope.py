"""The sites and light modes that a bundle assesses, for training, evaluation and scoring alike."""

from typing import Self

from monai_bundle.core.anatomy import (
    STOMACH_PARTS,
    STOMACH_SITES,
    FrameClassification,
    ImagingMode,
    Light,
    Site,
)
from monai_bundle.core.errors import DataError
from monai_bundle.core.results import FrameResult
from monai_bundle.core.stored_schema import StoredSchema

ANY = "any"

_SITE_SPELLINGS = {"esophagus": Site.OESOPHAGUS, "body": Site.CORPUS} | {
    site: site for site in Site
}


class Scope(StoredSchema, frozen=True):
    """The sites and the light mode of the frames that are assessed. None means any."""

    sites: tuple[Site, ...] | None = None
    light: Light | None = None

    def apply_options(self, sites: str | None, light: str | None) -> Self:
        """Return a copy with the values of --sites and --light, where they are not None.

        Raises DataError for an unknown site or light mode.
        """
        return type(self)(
            sites=self.sites if sites is None else _parse_sites(sites),
            light=self.light if light is None else _parse_light(light),
        )

    @property
    def stomach_parts(self) -> tuple[Site, ...]:
        """The sites that get a result of their own."""
        return tuple(site for site in STOMACH_PARTS if site in (self.sites or ()))

    def includes_site(self, site: Site) -> bool:
        """Return whether frames of `site` are assessed."""
        return self.sites is None or site in self.sites

    def includes_mode(self, mode: ImagingMode) -> bool:
        """Return whether frames in `mode` are assessed."""
        return self.light in (None, mode.light)

    def may_include(self, classification: FrameClassification) -> bool:
        """Return whether the frame is assessed in a gastroscopy or in a colonoscopy."""
        return self.includes_mode(classification.mode) and (
            self.includes_site(classification.upper_site) or self.includes_site(Site.COLON)
        )

    def find_exclusion_reason(self, classification: FrameClassification | None) -> str | None:
        """Return the site or light mode that is out of scope, or None if neither is."""
        if classification is None:
            return None
        site, mode = classification.site, classification.mode
        # The site is less reliable in enhanced light, so that reason has priority.
        if not self.includes_mode(mode):
            return str(mode)
        if not self.includes_site(site):
            is_uncertain = site is Site.STOMACH and self.stomach_parts
            return "an uncertain part of the stomach" if is_uncertain else str(site)
        return None

    def apply(self, result: FrameResult, classification: FrameClassification | None) -> FrameResult:
        """Return `result` with the frame's site and light, and not assessed if out of scope."""
        if classification is None:
            return result
        if reason := self.find_exclusion_reason(classification):
            result = FrameResult.from_rejection(reason, result.frame)
        return result.model_copy(
            update={
                "site": classification.site,
                "light": classification.mode.light,
                "in_scope": reason is None,
            }
        )

    def format_description(self) -> str:
        """Return a phrase such as "the stomach in white light"."""
        names = [str(site) for site in self.sites or ()]
        if Site.STOMACH in names:
            names = [name for name in names if name not in STOMACH_PARTS]
        sites = f"the {' and the '.join(names)}" if names else "any site"
        return f"{sites} in {self.light or ANY} light"


STOMACH_IN_WHITE_LIGHT = Scope(sites=STOMACH_SITES, light=Light.WHITE)


def _parse_sites(text: str) -> tuple[Site, ...] | None:
    names = text.casefold().replace(",", " ").split()
    if names == [ANY]:
        return None
    if not names or not _SITE_SPELLINGS.keys() >= set(names):
        raise DataError(
            f"--sites is {text!r}. It must be {ANY}, or a comma-separated list of: "
            f"{', '.join(Site)}."
        )
    sites = {_SITE_SPELLINGS[name] for name in names}
    if Site.STOMACH in sites or sites >= set(STOMACH_PARTS):
        sites.update(STOMACH_SITES)
    return tuple(site for site in Site if site in sites)


def _parse_light(text: str) -> Light | None:
    name = text.casefold().strip()
    if name not in (*Light, ANY):
        raise DataError(f"--light is {text!r}. It must be {', '.join(Light)} or {ANY}.")
    return None if name == ANY else Light(name)
