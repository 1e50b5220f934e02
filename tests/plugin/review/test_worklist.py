"""The worklist's order, filters, search, skips and blinding."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from sqlalchemy import update

from plugin.core.endoscopists import is_same_endoscopist
from plugin.database.tables import Study, StudySkip, User
from plugin.review.blinding import BLIND_STATUSES, get_visible_note, get_visible_status
from plugin.review.worklist import read_worklist_page
from plugin.review.worklist_query import WorklistFilters
from testkit import dicom
from testkit.console import ConsoleClient
from testkit.pipeline import SIGNER, open_pipeline
from testkit.worklist import receive_exam
from tests.plugin.web.pipeline_console import serve_console

SEARCHES_BY_NAME = {
    "Sørensen^Åse": ["sorensen", "Soerensen aase", "ase, søren"],
    "Łukasiewicz^Michał": ["lukasiewicz michal"],
    "Nguyễn^Đức": ["nguyen duc", "Nguyễn Đức"],
    "Yıldız^İpek": ["yildiz ipek", "YILDIZ"],  # noqa: RUF001
    "O'Brien^Seán": ["obrien", "o'brien", "O’Brien", "o brien sean", "brien"],  # noqa: RUF001
    "DSouza^Maria": ["d'souza"],
    "Müller-Weiß^Zoë": ["muller", "mueller-weiss", "mullerweiss", "ZOË mül", "weiß"],
    "Schroeder^Jens": ["Schröder"],
    "Þórðarson^Sæunn": ["thordarson saeunn"],
    "van der Berg^Piet": ["vanderberg", "van der berg"],
    "Иванов^Олег": ["ivanov", "иванов"],
    "王^伟": ["王"],
    "汪^伟": ["汪"],
}


def read_rows(pipeline, user=SIGNER, **filters):
    return read_worklist_page(pipeline.installation, user, WorklistFilters(**filters)).rows


def list_ids(pipeline, user=SIGNER, **filters):
    return [row.id for row in read_rows(pipeline, user, **filters)]


def get_study_id(response):
    """Return the ID of the study that `response` shows, or None for another page."""
    assert response.status_code == 200, response.text
    match = re.search(r"/studies/(\d+)", response.url)
    return match and int(match[1])


def test_search_finds_names_and_identifiers_typed_in_plain_letters(tmp_path, database_settings):
    with open_pipeline(tmp_path, None, **database_settings) as pipeline:
        expected = {}
        for study_id, (name, searches) in enumerate(SEARCHES_BY_NAME.items(), 1):
            receive_exam(pipeline, image_count=1, PatientName=name)
            expected |= {search: [study_id] for search in searches}
        (image,) = receive_exam(pipeline, 0.9, "0041007", 1, AccessionNumber="AB-000815")
        searches = (
            "41007",
            "0041007",
            "041007",
            "00410",
            "815",
            "ab000815",
            image.StudyInstanceUID,
        )
        expected |= {search: [study_id + 1] for search in searches}
        receive_exam(pipeline, patient="45120", image_count=1)
        expected |= {
            "0045120": [study_id + 2],
            "1007": [],
            "x%' OR 1=1 \0": [],
            "ß-" * 100: [],
            "00451": [],
        }
        assert {search: list_ids(pipeline, search=search) for search in expected} == expected


@pytest.mark.parametrize(
    ("full_name", "recorded_name", "expected"),
    [
        ("Sørensen^Anna", "SOERENSEN^ANNA^MARIA^Dr", True),
        ("Berg^Anna", "Dr. Anna Berg", True),
        ("Anna Berg", "Berg, A.", True),
        ("Anna van der Berg", "VanDerBerg^Anna", True),
        ("Berg^Anna", "Dr Berg", True),
        ("山田^太郎", "Yamada^Tarou=山田^太郎", True),
        ("Berg^Anna", "Berg^Anders", False),
        ("Berg^Anna", "Berg^Ann", False),
        ("Berg^Anna", "Lindberg^Anna", False),
        ("Andersen^Thomas", "Thomas^A", False),
        ("Dr", "Dr", False),
    ],
)
def test_is_same_endoscopist_compares_family_and_given_name(full_name, recorded_name, expected):
    assert is_same_endoscopist(full_name, recorded_name) == expected


def test_endoscopist_is_performing_physician_or_else_operator(pipeline):
    receive_exam(pipeline, PerformingPhysicianName=["Berg^A", "Roy^B^^"], OperatorsName="Nurse^C")
    receive_exam(pipeline, PerformingPhysicianName="^^", OperatorsName="Nurse^C")
    receive_exam(pipeline, ReferringPhysicianName="Referrer^D")
    actual = {row.id: row.endoscopists for row in read_rows(pipeline)}
    assert actual == {1: ["Berg^A", "Roy^B"], 2: ["Nurse^C"], 3: []}


def test_resend_corrects_endoscopist_without_new_result(pipeline):
    images = receive_exam(pipeline, PerformingPhysicianName="Berg^Anna")
    pipeline.run_until_idle()
    pipeline.receive_objects(dicom.copy_all_with(images, PerformingPhysicianName="Roy^Ben"))
    assert pipeline.run_until_idle() == ["delivered"]
    assert (read_rows(pipeline)[0].endoscopists, len(pipeline.get_sent())) == (["Roy^Ben"], 1)
    assert "Berg" not in str(pipeline.get_report_data().patient_study_attributes)


def test_worklist_orders_by_priority_and_applies_filters(tmp_path, bundle, database_settings):
    with (
        open_pipeline(tmp_path, bundle, **database_settings) as pipeline,
        serve_console(pipeline) as harness,
    ):
        receive_exam(pipeline, 0.999, PerformingPhysicianName=["Roy^Ben", "BERG^A"])
        receive_exam(pipeline, 0.9, PerformingPhysicianName="Berg^Anders")
        for probability in (0.5, 0.1, 0.01, None):
            receive_exam(pipeline, probability)
        pipeline.run_until_idle()
        user = ConsoleClient(harness, "anna", "--full-name", "Berg^Anna")
        assert user.get_worklist(search="", state="", since="") == [3, 1, 2, 4, 5, 6]
        assert get_study_id(user.get("/next")) == 3
        user.open_study(3).save("accept")
        pipeline.sign_study(2)
        pipeline.run_until_idle()
        assert user.get_worklist() == [1, 4, 5, 6, 3, 2]
        assert user.get_worklist(state="reviewed") == [3, 2]
        assert user.get_worklist(outcome="negative") == [4, 5, 2]
        assert user.get_worklist(mine=1) == [1, 3]
        assert user.get_worklist(unsigned=1) == [1, 4, 5, 6, 3]
        assert len(user.get_worklist(since="2020-01-01")) == 6
        assert user.get_worklist(until="2020-01-01") == []
        assert user.get("/", since="yesterday").status_code == 422

        blind = ConsoleClient(harness, "blind", "--blind")
        blind.open_study(5).save(outcome="positive")
        assert blind.get_worklist() == [6, 4, 3, 2, 1, 5]
        assert blind.get_worklist(state="reviewed") == blind.get_worklist(mine=1) == [5]
        assert get_study_id(blind.get("/next", after=6)) == 4


def test_skip_walks_through_all_studies_until_restart(pipeline):
    for _ in range(4):
        receive_exam(pipeline)
    pipeline.run_until_idle()
    with serve_console(pipeline) as harness:
        user, colleague = ConsoleClient(harness), ConsoleClient(harness, "colleague")
        assert [get_study_id(user.post(f"/studies/{each}/skip")) for each in (4, 4, 3)] == [3, 3, 2]
        user.open_study(2).save("accept")
        assert get_study_id(user.get("/next", after=2)) == 1
        assert get_study_id(colleague.get("/next")) == 4
        assert "You skipped 3 studies." in user.post("/studies/1/skip").text
        assert get_study_id(user.post("/next")) == 4

        assert user.post("/studies/4/skip", csrf="").status_code == 403
        assert user.post("/studies/99/skip").status_code == 404
        assert user.post("/studies/4/skip?page=2").url.endswith("/studies/3?page=2")
        with harness.database.begin_write() as session:
            session.execute(update(StudySkip).values(expires_at=datetime.now(UTC) - timedelta(1)))
        assert get_study_id(user.get("/next")) == 4


def read_blind_pages(directory, bundle, probabilities, *, with_colleagues):
    """Return the HTML of a blind user's worklist under each filter, and the order of /next."""
    directory.mkdir()
    with open_pipeline(directory, bundle) as pipeline, serve_console(pipeline) as harness:
        for index, probability in enumerate(probabilities):
            description = "Gastroscopy" if index else ""  # the first may be skipped
            receive_exam(pipeline, probability, StudyDescription=description, StudyDate="20200304")
        receive_exam(pipeline, StudyDescription="Colonoscopy", StudyDate="20200304")
        pipeline.run_until_idle()
        blind = ConsoleClient(harness, "blind", "--blind")
        blind.open_study(2).save(outcome="positive")
        if with_colleagues:  # they dispute the blind review, and sign another study
            pipeline.save_review(2)
            pipeline.sign_study(3)
        with harness.database.begin_write() as session:
            session.execute(update(Study).values(created_at=datetime(2020, 3, 4, tzinfo=UTC)))
        queries = [{}, {"outcome": "positive"}, {"unsigned": 1}, {"mine": 1}, {"done": 1}]
        queries += [{"state": state} for state in (*BLIND_STATUSES, "delivered", "reported")]
        pages = [blind.get("/", **query).text.replace(blind.csrf, "") for query in queries]
        order = [get_study_id(blind.get("/next"))]
        while order[-1]:
            order.append(get_study_id(blind.post(f"/studies/{order[-1]}/skip")))
        return pages, order


def test_blind_worklist_is_independent_of_model_and_colleagues(tmp_path, bundle):
    first = read_blind_pages(tmp_path / "a", bundle, [None, 0.9, 0.5, 0.1], with_colleagues=True)
    second = read_blind_pages(tmp_path / "b", bundle, [0.5, 0.1, 0.9, None], with_colleagues=False)
    assert first == second
    pages, order = first
    assert order == [4, 3, 1, None]
    assert "of another organ" in pages[0]


def test_study_skipped_as_not_assessable_is_unreviewed_for_blind_user(pipeline):
    receive_exam(pipeline, None, StudyDescription="")
    pipeline.run_until_idle()
    study, blind = pipeline.get_study(1), User(name="blind", blind=True)
    assert "can be assessed" in get_visible_note(study, SIGNER)
    assert get_visible_note(study, blind) == ""
    with pipeline.harness.database.begin_read() as session:
        statuses = [get_visible_status(session, study, user) for user in (SIGNER, blind)]
    assert statuses == ["skipped", "unreviewed"]


def test_late_image_reopens_study_for_its_blind_reviewer(pipeline):
    images = receive_exam(pipeline)
    pipeline.run_until_idle()
    pipeline.save_review(1)
    receive_exam(pipeline, 0.9, images[0].PatientID, 1, StudyInstanceUID=images[0].StudyInstanceUID)
    pipeline.run_until_idle()
    users = [User(name=name, blind=True) for name in (SIGNER.name, "other")]
    assert [read_rows(pipeline, user)[0].status for user in users] == ["reopened", "unreviewed"]
