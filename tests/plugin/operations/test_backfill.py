"""Backfill from archives that send no pending C-MOVE responses, or list studies inexactly."""

import time
from datetime import date

import pytest
from pynetdicom import evt
from pynetdicom.dimse_primitives import C_MOVE
from pynetdicom.service_class import QueryRetrieveServiceClass

from dicom_listener.client.query_retrieve import FIND_CLASS, MOVE_CLASS
from dicom_listener.undecoded_text import escape_bytes
from monai_bundle.core.progress import ignore_progress
from plugin.core.events import SERVICE
from plugin.core.settings import DestinationConfig
from plugin.operations.backfill import Backfill, build_queries
from testkit.dicom import copy_all_with
from testkit.dimse_server import run_dimse_server
from testkit.http_server import run_http_server
from testkit.pipeline import build_tiny_study, open_pipeline


@pytest.fixture
def pipeline(tmp_path):
    with open_pipeline(tmp_path, None) as pipeline:
        yield pipeline


def run_move_backfill(pipeline, monkeypatch, move_images, timeout_seconds=30):
    """`move_images()` handles each C-MOVE, and returns its only status or None for no response."""

    def handle_find(event):
        keys = {element.keyword: element.value or "" for element in event.identifier}
        for match in pipeline.archive.find_matches(keys.pop("QueryRetrieveLevel"), keys):
            yield 0xFF00, match

    def handle_move(service, request, context):
        response = C_MOVE()
        response.MessageIDBeingRespondedTo = request.MessageID
        if (status := move_images()) is not None:
            response.Status = status
            service.dimse.send_msg(response, context.context_id)

    monkeypatch.setattr(QueryRetrieveServiceClass, "_move_scp", handle_move)
    with run_dimse_server([FIND_CLASS, MOVE_CLASS], [(evt.EVT_C_FIND, handle_find)]) as settings:
        source = DestinationConfig(**settings, timeout_seconds=timeout_seconds)
        return Backfill(pipeline.installation, source, SERVICE, move=True).run(
            [{}], ignore_progress
        )


def test_move_outlasts_timeout_while_images_arrive(pipeline, monkeypatch):
    pipeline.archive.objects = images = build_tiny_study(range(8))
    move_count = 0

    def move_images():
        nonlocal move_count
        move_count += 1
        for image in images:
            time.sleep(0.4)
            pipeline.receive_objects([image])
        return 0

    result = run_move_backfill(pipeline, monkeypatch, move_images, timeout_seconds=2)
    assert (result.fetched_count, result.errors, move_count) == (8, [], 1)


def test_move_without_progress_names_timeout_setting(pipeline, monkeypatch):
    pipeline.archive.objects = build_tiny_study([0])
    result = run_move_backfill(pipeline, monkeypatch, lambda: None, timeout_seconds=1)
    assert (result.fetched_count, "raise its timeout_seconds" in result.errors[0]) == (0, True)


def test_queued_move_is_not_counted_as_fetched(pipeline, monkeypatch):
    pipeline.archive.objects = images = build_tiny_study()
    result = run_move_backfill(
        pipeline, monkeypatch, lambda: pipeline.receive_objects(images[:1]) or 0
    )
    assert (result.fetched_count, result.queued_count, result.errors) == (1, 2, [])


def test_http_401_ends_search(pipeline):
    queries = build_queries(date(2024, 3, 1), date(2024, 3, 3), ())
    with run_http_server(lambda _: (401, {})) as url:
        job = Backfill(pipeline.installation, DestinationConfig(url=url), SERVICE)
        (error,) = job.run(queries, ignore_progress).errors
    assert "20240301 and all later queries" in error


@pytest.mark.parametrize(("empty_level", "noun"), [("SERIES", "series"), ("IMAGE", "images")])
def test_empty_listing_is_named_in_warning(pipeline, empty_level, noun):
    archive, find = pipeline.archive, pipeline.archive.find_matches
    archive.objects = images = build_tiny_study([0])
    archive.find_matches = lambda level, keys: [] if level == empty_level else find(level, keys)
    (warning,) = pipeline.run_backfill(send=False).warnings
    assert images[0].StudyInstanceUID in warning
    assert warning.endswith(f"lists no {noun}")


def override_listed_value(archive, keyword, value):
    find = archive.find_matches

    def find_matches(level, keys):
        matches = find(level, keys)
        for match in matches if keyword in keys else ():
            setattr(match, keyword, value)
        return matches

    archive.find_matches = find_matches


def test_overstated_series_count_is_only_a_warning(pipeline):
    pipeline.archive.objects = build_tiny_study([0])
    override_listed_value(pipeline.archive, "NumberOfStudyRelatedSeries", 2)
    result = pipeline.run_backfill(send=False)
    assert (result.fetched_count, result.errors) == (1, [])
    assert "lists 1 series, but counts 1 more" in result.warnings[0]


@pytest.mark.parametrize("decode_name", [escape_bytes, lambda name: name.decode("latin_1")])
@pytest.mark.parametrize(
    ("character_set", "name"),
    [
        ("GB18030", "李^明".encode("gb18030")),
        ("\\ISO 2022 IR 149", b"\x1b$)C\xc8\xab^\x1b$)C\xb1\xe6\xb5\xbf"),
    ],
)
def test_listing_in_caller_character_set_is_not_a_correction(
    pipeline, character_set, name, decode_name
):
    character_sets = pipeline.installation.settings.listener.caller_character_sets
    character_sets[pipeline.destination.ae_title] = character_set
    pipeline.archive.objects = copy_all_with(
        build_tiny_study([0], "unknown"), SpecificCharacterSet=None, PatientName=name
    )
    override_listed_value(pipeline.archive, "PatientName", decode_name(name))
    results = [pipeline.run_backfill(send=True) for _ in range(2)]
    assert [(result.fetched_count, result.errors) for result in results] == [(1, []), (0, [])]
