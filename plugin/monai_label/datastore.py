"""Antrum's frames and labels as a MONAI Label datastore. It stores nothing itself."""

import json
import re
import tempfile
import time
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from http import HTTPStatus
from pathlib import Path
from typing import Any, NoReturn

from monailabel.interfaces.datastore import Datastore
from starlette.exceptions import HTTPException

from plugin.monai_label.client import get_json, send_request

FINAL_TAG = "final"
_INFO_KEYS = ("study", "site", "light")
_MAX_TEMPORARY_FILES = 64
_COUNT_CACHE_SECONDS = 10


def build_frame_path(image_id: object) -> str:
    """Return the API path of the frame `image_id`. Raise a 404 if the ID is malformed."""
    if not isinstance(image_id, str) or not re.fullmatch(r"\d{1,9}-\d{1,9}", image_id, re.ASCII):
        raise HTTPException(HTTPStatus.NOT_FOUND, "Name an image of the datastore, such as 12-1.")
    return f"frames/{image_id}"


def get_label_names() -> dict[str, str]:
    """Return MONAI Label's name for each label class, in the order of their indices."""
    finding = get_json("model")["finding"]["label"]
    return {"negative": "normal", "positive": finding, "other": "other", "unusable": "unusable"}


class AntrumDatastore(Datastore):  # type: ignore[misc]
    """A datastore whose images are Antrum's frames. Only labels can be written."""

    def __init__(self) -> None:
        self._temporary_files: deque[Any] = deque(maxlen=_MAX_TEMPORARY_FILES)

    def name(self) -> str:
        return "Antrum"

    def description(self) -> str:
        return "The frames that Antrum has received"

    def status(self) -> dict[str, Any]:
        counts = _fetch_counts(int(time.monotonic() // _COUNT_CACHE_SECONDS))
        labelled_count = counts["labelled"]
        return {
            "total": counts["images"],
            "completed": labelled_count,
            "label_tags": {FINAL_TAG: labelled_count},
        }

    def json(self) -> dict[str, Any]:
        objects = {
            item["id"]: {
                "image": {"ext": ".jpg", "info": {key: item[key] for key in _INFO_KEYS}},
                "labels": {FINAL_TAG: {"ext": ".json", "info": {}}} if item["labelled"] else {},
            }
            for item in self._iter_frames()
        }
        return {"name": self.name(), "description": self.description(), "objects": objects}

    def datalist(self) -> list[dict[str, Any]]:
        return [{"image": image, "label": image} for image in self.get_labeled_images()]

    def list_images(self) -> list[str]:
        return [item["id"] for item in self._iter_frames()]

    def get_labeled_images(self, *_: Any, **__: Any) -> list[str]:
        return [item["id"] for item in self._iter_frames() if item["labelled"]]

    def get_unlabeled_images(self, *_: Any, **__: Any) -> list[str]:
        return [item["id"] for item in self._iter_frames() if not item["labelled"]]

    def get_image_info(self, image_id: str) -> dict[str, Any]:
        return dict(get_json(build_frame_path(image_id)), name=f"{image_id}.jpg")

    def get_image_uri(self, image_id: str) -> str:
        return self._write_temporary_file(
            image_id, ".jpg", send_request("GET", f"{build_frame_path(image_id)}/picture").content
        )

    def get_label_info(self, label_id: str, label_tag: str) -> dict[str, Any]:
        label = get_json(f"{build_frame_path(label_id)}/label")
        name = get_label_names().get(label["mark"])
        return {"label": name, "site": label["site"], "regions": label["regions"]}

    def get_label_uri(self, label_id: str, label_tag: str) -> str:
        label = json.dumps(self.get_label_info(label_id, label_tag))
        return self._write_temporary_file(label_id, ".json", label.encode())

    def save_label(
        self, image_id: str, label_filename: str, label_tag: str, label_info: Any
    ) -> str:
        path = f"{build_frame_path(image_id)}/label"
        file = Path(label_filename)
        content = file.read_bytes()
        file.unlink()  # MONAI Label does not delete it after an error
        # By convention, other tags hold a model's output, which must never become a label.
        if label_tag != FINAL_TAG:
            raise HTTPException(HTTPStatus.BAD_REQUEST, f"Only the tag '{FINAL_TAG}' is saved.")
        options = label_info if isinstance(label_info, dict) else {}
        query = {key: options[key] for key in ("finding", "undo") if key in options}
        precondition = {"expected": options["expected"]} if "expected" in options else {}
        send_request("PUT", path, json=_parse_label(content) | precondition, params=query)
        _fetch_counts.cache_clear()
        return image_id

    def update_image_info(self, image_id: str, info: dict[str, Any]) -> None:
        """Ignore `info`, in which MONAI Label records when it offered an image."""

    def refresh(self) -> None:
        _fetch_counts.cache_clear()

    def _raise_forbidden(self, *_: Any, **__: Any) -> NoReturn:
        raise HTTPException(HTTPStatus.FORBIDDEN, "Antrum's datastore does not allow this.")

    add_image = remove_image = remove_label = update_label_info = get_dataset_archive = (
        _raise_forbidden
    )
    set_name = set_description = get_image = get_label = _raise_forbidden
    get_label_by_image_id = get_labels_by_image_id = _raise_forbidden

    def _iter_frames(self) -> Iterator[dict[str, Any]]:
        after_image_id = 0
        while page := get_json("frames", after=after_image_id, limit=5000):
            yield from page
            after_image_id = page[-1]["image"]

    def _write_temporary_file(self, name: str, suffix: str, content: bytes) -> str:
        """Return the path of a new file with `content`, because MONAI Label serves only files.

        The file is deleted when newer ones evict it from `_temporary_files`.
        """
        file = tempfile.NamedTemporaryFile(prefix=f"{name}-", suffix=suffix)  # noqa: SIM115
        file.write(content)
        file.flush()
        self._temporary_files.append(file)
        return file.name


@lru_cache(1)
def _fetch_counts(cache_period: int) -> dict[str, int]:
    """Return the image counts, cached while `cache_period` is unchanged.

    The review page polls them, and counting a million images takes 0.5 s.
    """
    return dict(get_json("frames/count"))


def _parse_label(content: bytes) -> dict[str, Any]:
    """Return the API's label for MONAI Label's JSON `content`, without absent fields."""
    label_classes = {name: label_class for label_class, name in get_label_names().items()}
    try:
        document = json.loads(content)
        label = {key: document[key] for key in ("site", "regions") if key in document}
        if "label" in document or not label:
            name = document["label"]
            label["mark"] = None if name is None else label_classes[name.strip().casefold()]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise HTTPException(
            HTTPStatus.BAD_REQUEST,
            f'A label is JSON such as {{"label": "normal"}}, with one of: '
            f"{', '.join(label_classes)}.",
        ) from error
    return label
