"""The results of `Model`, which convert to tables and display in a notebook."""

import html
import io
from base64 import b64encode
from collections.abc import Iterable
from pathlib import Path
from typing import ClassVar

from monai_bundle.core.anatomy import STOMACH_PARTS
from monai_bundle.core.csv_files import save_csv
from monai_bundle.core.results import FrameResult, StudyResult

type StrPath = str | Path
type TableRow = dict[str, str | int | float | None]

_MAX_DISPLAYED_ROWS = 100
_DISPLAY_SIZE = 640
_SITE_FIELDS = ("outcome", "probability", "assessed", "frames")


class PredictedFrame(FrameResult, frozen=True):
    """The result for one frame of the file `path`. A notebook shows it with its heat map."""

    columns: ClassVar = ("path", "frame", "outcome", "probability", "reason", "site", "light")

    path: Path

    def to_row(self) -> TableRow:
        """Return its values by the names in `columns`."""
        values = self.model_dump(mode="json", include=set(self.columns))
        return {name: values[name] for name in self.columns}

    def format_result(self) -> str:
        """Return its outcome, with the probability or the reason why it has none."""
        return f"{self.outcome.replace('_', ' ')} ({self.reason or f'{self.probability:.0%}'})"

    def _repr_html_(self) -> str:
        caption = f"{self.path.name}, frame {self.frame}: {self.format_result()}"
        image = f'<img alt="" src="{self._encode_heat_map()}">' if self.readable else ""
        return f"<figure>{image}<figcaption>{html.escape(caption)}</figcaption></figure>"

    def _encode_heat_map(self) -> str:
        """Return a data URL. It shows only the field of view, because notebooks are shared."""
        from PIL import Image

        from monai_bundle.frames.loader import load_frame
        from monai_bundle.inference.heat_maps import draw_cropped_heat_map

        image = Image.fromarray(
            draw_cropped_heat_map(load_frame(self.path, self.frame), self.regions)
        )
        image.thumbnail((_DISPLAY_SIZE, _DISPLAY_SIZE))
        image.save(buffer := io.BytesIO(), "JPEG", quality=90)
        return f"data:image/jpeg;base64,{b64encode(buffer.getvalue()).decode()}"


class PredictedStudy(StudyResult, frozen=True):
    """The result for one exam. `study` is its Study Instance UID, or else its directory."""

    columns: ClassVar = (
        "study",
        "outcome",
        "probability",
        "assessed",
        "frames",
        "out_of_scope",
        "antrum_missing",
        *(f"{site}_{name}" for site in STOMACH_PARTS for name in _SITE_FIELDS),
    )

    study: str

    def to_row(self) -> TableRow:
        """Return its values by the names in `columns`."""
        values = self.model_dump(mode="json")
        for site, site_values in values["sites"].items():
            values |= {f"{site}_{name}": value for name, value in site_values.items()}
        return {name: values.get(name) for name in self.columns}


class Results[Result: PredictedFrame | PredictedStudy](list[Result]):
    """A list of results, which a notebook shows as a table."""

    def __init__(self, results: Iterable[Result], result_type: type[Result]) -> None:
        super().__init__(results)
        self.columns: tuple[str, ...] = result_type.columns

    def to_table(self) -> list[TableRow]:
        """Return a dictionary for each result. `pandas.DataFrame` takes the list as it is."""
        return [result.to_row() for result in self]

    def to_csv(self, path: StrPath) -> None:
        """Write the table to `path`. A spreadsheet runs none of its text as a formula."""
        save_csv(Path(path), self.columns, (result.to_row().values() for result in self))

    def _repr_html_(self) -> str:
        def format_row(cells: Iterable[object], tag: str) -> str:
            texts = (html.escape("" if cell is None else str(cell)) for cell in cells)
            return "<tr>" + "".join(f"<{tag}>{text}</{tag}>" for text in texts) + "</tr>"

        rows = [format_row(each.to_row().values(), "td") for each in self[:_MAX_DISPLAYED_ROWS]]
        caption = f"<caption>{len(rows)} of {len(self)} results</caption>"
        return f"<table>{caption}{format_row(self.columns, 'th')}{''.join(rows)}</table>"
