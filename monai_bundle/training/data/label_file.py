"""Reading a label file, which has one row for each image."""

from dataclasses import replace
from pathlib import Path

from monai_bundle.core.anatomy import Site
from monai_bundle.core.errors import DataError
from monai_bundle.training.data.labelled_data import LabelledData
from monai_bundle.training.data.labelled_image import LabelledImage, normalise_text
from monai_bundle.training.data.tables import BLANK_VALUES, MISSING_VALUES, TableRow, read_table

_REQUIRED_COLUMNS = ("path", "label", "patient")
_OPTIONAL_COLUMNS = ("device", "exam", "source_hash")
_SITE_COLUMN = "site"


def read_label_file(path: Path) -> LabelledData:
    """Return the image of each row. Raises DataError for a missing or destroyed value.

    A `site` column may also name hospitals, so it is anatomical only if all its values are.
    """
    rows = list(read_table(path, _REQUIRED_COLUMNS))
    other_site_row = next((row for row in rows if not _has_known_site(row)), None)
    images = [_read_image(row, has_sites=other_site_row is None) for row in rows]
    if other_site_row is None:
        return LabelledData(images)
    note = (
        f"The site column is not used as anatomy: {other_site_row[_SITE_COLUMN]!r} in cell "
        f"{other_site_row.get_cell_name(_SITE_COLUMN)} is none of {', '.join(Site)}."
    )
    return LabelledData(images, [note])


def _has_known_site(row: TableRow) -> bool:
    site = normalise_text(row.get_optional(_SITE_COLUMN))
    return site in BLANK_VALUES or site in Site


def _read_image(row: TableRow, *, has_sites: bool) -> LabelledImage:
    if missing := [
        column for column in _REQUIRED_COLUMNS if normalise_text(row[column]) in MISSING_VALUES
    ]:
        raise DataError(f"{row.path}, {row.location}: no {' and no '.join(missing)} is given.")
    for column in _REQUIRED_COLUMNS:
        row.check_intact(column)
    image = LabelledImage.from_user_input(
        row.path.parent / row["path"].replace("\\", "/"),
        row["label"],
        row.get_identifier("patient"),
        row.get_optional("device"),
    )
    site = normalise_text(row.get_optional(_SITE_COLUMN))
    used_columns = [*_REQUIRED_COLUMNS, *_OPTIONAL_COLUMNS, *([_SITE_COLUMN] if has_sites else [])]
    return replace(
        image,
        exam=normalise_text(row.get_identifier("exam")) if "exam" in row.header else "",
        site=Site(site) if has_sites and site in Site else None,
        source_hash=normalise_text(row.get_optional("source_hash")),
        attributes=row.get_attributes(used_columns),
    )
