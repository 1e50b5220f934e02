"""Data stored by Antrum 0.1.0 stays usable. `0.1.0/write_fixtures.py` wrote the fixtures."""

import hashlib
import json
import re
import shutil
import time
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path

import alembic.command
import alembic.config
import alembic.script
import numpy as np
import pytest
import requests
import sqlalchemy
import torch

from monai_bundle.inference.backbone_file import load_backbone
from monai_bundle.inference.loading import load_scorer
from monai_bundle.inference.manifest import Bundle
from monai_bundle.inference.network import ShuffleNetExtractor
from monai_bundle.inference.scope import Scope
from plugin.database.search import build_search_condition
from plugin.database.status import update_status
from plugin.database.tables import Study
from plugin.demo.pacs import EmbeddedPacs
from testkit.dicom import get_report_text
from testkit.harness import ServiceHarness, build_destination
from testkit.processes import find_free_port, invoke_command, run_service, wait_until
from testkit.requirements import ROOT

FIXTURE_DIRECTORY = Path(__file__).with_name("0.1.0")
EXPECTED = json.loads((FIXTURE_DIRECTORY / "expected.json").read_text())
TABLES = EXPECTED["tables"]
STUDIES = {study["patient_id"]: study for study in TABLES["studies"]}
BACKBONE_PATH = ROOT / "monai_bundle/models/narrow.safetensors"

PROBABILITY_TOLERANCE = 1e-4
# Checked through `antrum status` and `antrum audit verify --head` instead.
DERIVED_COLUMNS = {"studies": {"status", "urgency"}, "chain": {"length", "hash"}}
IDLE_SECONDS = 1.5


@dataclass(frozen=True)
class OpenedInstallation:
    """An installation with the released data, and its state before any service has started."""

    config_path: Path
    data_directory: Path
    database_url: str
    base_url: str
    web_port: int
    pacs: EmbeddedPacs
    is_restored: bool
    status_output: str
    initial_tables: dict


def find_differences(expected, actual, path="", tolerance=0.0):
    """Yield a message for each value of `expected` that `actual` lacks. Added keys are ignored."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key, value in expected.items():
            if key in actual:
                yield from find_differences(value, actual[key], f"{path}.{key}", tolerance)
            else:
                yield f"{path}.{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):
        for index, pair in enumerate(zip(expected, actual, strict=True)):
            yield from find_differences(*pair, f"{path}[{index}]", tolerance)
    elif actual != (
        pytest.approx(expected, abs=tolerance) if isinstance(expected, float) else expected
    ):
        yield f"{path} is {actual!r}, expected {expected!r}"


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


@contextmanager
def connect_database(database_url):
    url = database_url.replace("postgresql://", "postgresql+psycopg://")
    with sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool).begin() as connection:
        yield connection


def reflect_tables(connection):
    """Return the tables in the order of their foreign keys."""
    metadata = sqlalchemy.MetaData()
    metadata.reflect(connection)
    return metadata.sorted_tables


def read_tables(database_url):
    """Return the rows of every table by table name."""
    with connect_database(database_url) as connection:
        return {
            table.name: [
                dict(row)
                for row in connection.execute(
                    table.select().order_by(*table.primary_key)
                ).mappings()
            ]
            for table in reflect_tables(connection)
        }


def create_alembic_config(connection=None):
    config = alembic.config.Config(attributes={"connection": connection})
    config.set_main_option("script_location", "plugin.database:migrations")
    return config


def create_revision_0001(database_url, source_tables):
    """Fill the empty PostgreSQL database `database_url` as 0.1.0 would have left it."""
    with connect_database(database_url) as connection:
        alembic.command.upgrade(create_alembic_config(connection), "0001")
        tables = [table for table in reflect_tables(connection) if table.name != "alembic_version"]
        assert {table.name for table in tables} == set(TABLES)
        connection.exec_driver_sql("DELETE FROM chain")
        for table in tables:
            if rows := source_tables[table.name]:
                assert set(table.columns.keys()) == set(rows[0])
                connection.execute(table.insert(), rows)
                sequence = sqlalchemy.func.pg_get_serial_sequence(table.name, "id")
                connection.scalar(sqlalchemy.func.setval(sequence, rows[-1]["id"]))


def get_pending_uids(patient_id):
    """Return the sorted UIDs of the results that 0.1.0 queued for `patient_id` and did not send."""
    report_ids = {r["id"] for r in TABLES["reports"] if r["study_id"] == STUDIES[patient_id]["id"]}
    object_ids = {d["object_id"] for d in TABLES["deliveries"] if d["state"] == "pending"}
    return sorted(
        result["uid"]
        for result in TABLES["result_objects"]
        if result["report_id"] in report_ids and result["id"] in object_ids
    )


def get_received_results(installation, patient_id):
    study_uid = STUDIES[patient_id]["uid"]
    return [result for result in installation.pacs.received if result.StudyInstanceUID == study_uid]


def read_states(installation):
    return parse_states(invoke_command("status", "--config", installation.config_path).stdout)


def parse_states(status_output):
    """Return the state of each study in the output of `antrum status`, by patient ID."""
    return dict(re.findall(r"\d\d:\d\d +(\S+) +A\d+ +\d+ +(\w+)", status_output))


def log_in(installation, user_name):
    """Return the HTTP session, and the response to the login."""
    session = requests.Session()
    credentials = {"name": user_name, "password": EXPECTED["passwords"][user_name]}
    return session, session.post(f"{installation.base_url}/login", credentials)


def get_with_token(installation, path, scope):
    headers = {"Authorization": f"Bearer {EXPECTED['tokens'][scope]}"}
    return requests.get(installation.base_url + path, headers=headers)


@pytest.fixture(
    scope="module",
    params=["upgrade-sqlite", "upgrade-postgresql", "restore-sqlite", "restore-postgresql"],
)
def installation(request, release_directory, tmp_path_factory):
    operation, backend = request.param.split("-")
    directory = tmp_path_factory.mktemp(request.param)
    config_path = directory / "antrum.toml"
    data_directory = directory / "data"
    web_port = find_free_port()
    database_url = sqlite_url = f"sqlite:///{data_directory}/antrum.db"
    if backend == "postgresql":
        database_url = request.getfixturevalue("postgresql").create_database()

    with EmbeddedPacs() as pacs:
        config_path.write_text(f"""
            data_dir = "data"
            bundle = "{release_directory / "bundle"}"
            {f'database_url = "{database_url}"' if backend == "postgresql" else ""}
            scoring.workers = 1
            web.port = {web_port}
            listener.port = {find_free_port()}
            listener.allowed_callers = ["PACS"]
            listener.quiet_seconds = 0.5
            [[destinations]]
            ae_title = "PACS"
            host = "127.0.0.1"
            port = {pacs.port}
            rejection_notes = true
        """)
        if operation == "restore":
            backup_directory = shutil.copytree(release_directory / "backup", directory / "backup")
            invoke_command("restore", backup_directory, "--config", config_path)
        else:
            shutil.copytree(release_directory / "data", data_directory)
            if backend == "postgresql":
                create_revision_0001(database_url, read_tables(sqlite_url))
                (data_directory / "antrum.db").unlink()
        status_output = invoke_command("status", "--config", config_path).stdout
        yield OpenedInstallation(
            config_path=config_path,
            data_directory=data_directory,
            database_url=database_url,
            base_url=f"http://127.0.0.1:{web_port}",
            web_port=web_port,
            pacs=pacs,
            is_restored=operation == "restore",
            status_output=status_output,
            initial_tables=json.loads(
                json.dumps(read_tables(database_url), default=datetime.isoformat)
            ),
        )


@pytest.fixture(scope="module")
def service(installation):
    """Run the service. Yield the UIDs that it sent before any test acted on it."""
    with run_service(installation.config_path, installation.web_port):
        wait_until(lambda: read_states(installation)["PENDING"] == "delivered")
        time.sleep(IDLE_SECONDS)  # for unexpected results to arrive
        yield sorted(result.SOPInstanceUID for result in installation.pacs.received)


def test_bundle_from_release_has_same_hash(release_directory):
    assert Bundle.open(release_directory / "bundle").hash == EXPECTED["bundle_hash"]


def test_bundle_from_release_has_same_manifest_values(release_directory):
    manifest = Bundle.open(release_directory / "bundle").manifest.model_dump(
        mode="json", by_alias=True
    )
    # What 0.1.0 called validated is now the level "cross-validated".
    manifest["validated"] = manifest["cross_validated"]
    manifest["not_validated_because"] = manifest["cross_validation_failures"]
    assert list(find_differences(EXPECTED["manifest"], manifest)) == []


def test_released_bundle_without_scope_returns_recorded_results(release_directory):
    """The assessed inputs are indeterminate only with the calibrated thresholds."""
    bundle = Bundle.open(release_directory / "bundle")
    manifest = bundle.manifest.model_copy(update={"scope": Scope()})
    scorer = load_scorer(replace(bundle, manifest=manifest))
    actual = {
        name: scorer.score_file(release_directory / "inputs" / name)[0].model_dump(mode="json")
        for name in EXPECTED["predictions"]
    }
    differences = find_differences(EXPECTED["predictions"], actual, tolerance=PROBABILITY_TOLERANCE)
    assert list(differences) == []


def test_predict_with_released_bundle_returns_result_for_each_input(release_directory):
    arguments = (
        "predict",
        release_directory / "inputs",
        "--bundle",
        release_directory / "bundle",
        "--json",
    )
    results = map(json.loads, invoke_command(*arguments).stdout.splitlines())
    assert {Path(result["path"]).name for result in results} == EXPECTED["predictions"].keys()


def test_backbone_from_release_returns_recorded_features(release_directory):
    assert compute_sha256(BACKBONE_PATH) == EXPECTED["backbone"]["sha256"], (
        f"{BACKBONE_PATH.name} has changed. Add the file of 0.1.0 to the fixtures, and load that."
    )
    features = ShuffleNetExtractor(load_backbone(BACKBONE_PATH), 96).requires_grad_(False)
    region = (
        torch.from_numpy(np.load(release_directory / "inputs/region.npy")).float().permute(2, 0, 1)
    )
    pooled_features = features(region[None]).mean((2, 3))[0].tolist()
    assert pooled_features == pytest.approx(EXPECTED["backbone"]["features"], abs=1e-3)


def test_database_from_release_is_migrated_to_head_revision(installation):
    head = alembic.script.ScriptDirectory.from_config(create_alembic_config()).get_current_head()
    assert installation.initial_tables["alembic_version"] == [{"version_num": head}]


def test_database_from_release_keeps_every_row_and_value(installation):
    expected = {
        name: {
            row["id"]: {key: row[key] for key in row.keys() - DERIVED_COLUMNS.get(name, set())}
            for row in rows
        }
        for name, rows in TABLES.items()
    }
    if installation.is_restored:
        expected["logins"] = {}  # a backup holds no login sessions
    actual = {
        name: {row["id"]: row for row in rows}
        for name, rows in installation.initial_tables.items()
        if name in expected
    }
    assert list(find_differences(expected, actual)) == []


def test_status_after_opening_lists_recorded_states(installation):
    assert parse_states(installation.status_output) == EXPECTED["study_states"]


def test_spool_from_release_keeps_every_file_hash(installation):
    spool_directory = installation.data_directory / "spool"
    actual = {name: compute_sha256(spool_directory / name) for name in EXPECTED["spool"]}
    assert actual == EXPECTED["spool"]


def test_audit_verify_with_recorded_head_succeeds(installation):
    arguments = ("--head", EXPECTED["audit_head"], "--config", installation.config_path)
    assert invoke_command("audit", "verify", *arguments).exit_code == 0


def test_service_on_start_sends_only_pending_results_with_original_uids(service):
    assert service == get_pending_uids("PENDING")


@pytest.mark.usefixtures("service")
def test_service_on_start_fingerprints_and_classifies_released_images(installation):
    def get_scored_images():
        images = read_tables(installation.database_url)["images"]
        return [image for image in images if image["state"] == "scored"]

    wait_until(lambda: all(image["identifying"] is not None for image in get_scored_images()))
    assert sum(image["pixel_digest"] is None for image in get_scored_images()) == 1  # truncated
    assert any(image["classifications"] for image in get_scored_images())
    assert "step_failed" not in installation.config_path.with_suffix(".log").read_text()


@pytest.mark.usefixtures("service")
def test_login_with_released_passwords_accepts_all_but_disabled_user(installation):
    actual = {name: log_in(installation, name)[1].status_code for name in EXPECTED["passwords"]}
    assert actual == dict.fromkeys(EXPECTED["passwords"], 200) | {"disabled": 401}


@pytest.mark.usefixtures("service")
def test_api_with_released_tokens_enforces_their_scopes(installation):
    paths = ("/metrics", "/api/studies", "/api/frames")
    actual = {
        scope: [get_with_token(installation, path, scope).status_code for path in paths]
        for scope in EXPECTED["tokens"]
    }
    assert actual == {"send": [200, 403, 403], "read": [200, 200, 403], "label": [200, 200, 200]}


@pytest.mark.usefixtures("service")
def test_api_after_start_reports_released_model_as_active(installation):
    model = get_with_token(installation, "/api/model", "read").json()
    assert model["hash"] == EXPECTED["bundle_hash"]


@pytest.mark.usefixtures("service")
def test_console_with_released_data_renders_every_page(installation):
    paths = ["/", "/status", *(f"/studies/{study['id']}" for study in STUDIES.values())]
    for user_name in ("admin", "blind"):
        session, _ = log_in(installation, user_name)
        actual = {path: session.get(installation.base_url + path).status_code for path in paths}
        assert actual == dict.fromkeys(paths, 200), user_name


@pytest.mark.usefixtures("service")
def test_holds_resolve_on_released_hold_delivers_only_kept_study(installation):
    (hold_id,) = (hold["id"] for hold in TABLES["holds"] if hold["kept"] is None)
    invoke_command(
        "holds", "resolve", hold_id, "--keep", "first", "--config", installation.config_path
    )
    wait_until(lambda: read_states(installation)["HELD-FIRST"] == "delivered")
    assert read_states(installation)["HELD-SECOND"] == "withdrawn"
    results = get_received_results(installation, "HELD-FIRST")  # both sides share the study UID
    assert sorted(result.SOPInstanceUID for result in results) == get_pending_uids("HELD-FIRST")


@pytest.mark.usefixtures("service")
def test_sign_on_released_review_delivers_verified_report(installation):
    def find_verified_reports():
        results = get_received_results(installation, "REVIEWED")
        return [result for result in results if result.get("VerificationFlag") == "VERIFIED"]

    session, _ = log_in(installation, "reviewer")
    study_url = f"{installation.base_url}/studies/{STUDIES['REVIEWED']['id']}"
    page = session.get(study_url).text
    fields = dict(re.findall(r'name="(csrf|revision)" value="([^"]*)"', page))
    response = session.post(f"{study_url}/sign", fields)
    assert response.status_code == 200, response.text
    report = wait_until(find_verified_reports)[0]
    assert report.VerifyingObserverSequence[0].VerifyingObserverName == "Reviewer^Test"
    assert "before review: Suggests atrophic gastritis" in get_report_text(report)


@contextmanager
def open_upgraded_database(release_directory, directory, *statements):
    """Yield the released database, upgraded after the SQL `statements` have run on it."""
    data_directory = shutil.copytree(release_directory / "data", directory / "data")
    with connect_database(f"sqlite:///{data_directory}/antrum.db") as connection:
        for statement in statements:
            connection.exec_driver_sql(statement)
    with closing(ServiceHarness(directory, None).database) as database:
        yield database


def test_upgrade_indexes_plain_spellings_of_stored_studies(release_directory, tmp_path):
    statement = """UPDATE studies SET subject = json_set(
        subject, '$.PatientName', 'Sørensen^Łukasz', '$.PatientID', '0041007') WHERE id = 2"""
    with (
        open_upgraded_database(release_directory, tmp_path, statement) as database,
        database.begin_read() as session,
    ):
        condition = build_search_condition("sorensen lukasz 41007")
        assert session.scalars(sqlalchemy.select(Study.id).where(condition)).all() == [2]


@pytest.mark.parametrize(
    ("outcome", "probability"),
    [("positive", 0.99), ("negative", 0.3), ("indeterminate", 0.45), ("not_assessable", "NULL")],
)
def test_upgrade_gives_stored_studies_current_priorities(
    release_directory, tmp_path, outcome, probability
):
    statement = f"UPDATE conclusions SET outcome = '{outcome}', probability = {probability}"
    with open_upgraded_database(release_directory, tmp_path, statement) as database:
        query = sqlalchemy.select(Study).order_by(Study.id)
        with database.begin_write() as session:
            migrated = [study.priority for study in session.scalars(query)]
            for study in session.scalars(query):
                update_status(session, study)
        with database.begin_read() as session:
            assert migrated == pytest.approx([study.priority for study in session.scalars(query)])


def test_upgrade_applies_dropped_correction_and_reopens_study_reviewed_after_signing(
    release_directory, tmp_path, pacs
):
    """The rows are added as 0.1.0 would have written them."""
    data_directory = shutil.copytree(release_directory / "data", tmp_path / "data")
    database_url = f"sqlite:///{data_directory}/antrum.db"
    rows, delivered, signed = read_tables(database_url), STUDIES["DELIVERED"], STUDIES["SIGNED"]
    image = next(row for row in rows["images"] if row["study_id"] == delivered["id"])
    review = next(row for row in rows["reviews"] if row["id"] == signed["review_id"])
    duplicate = image | {"id": 1000, "state": "duplicate", "file": f"{image['file']}.copy"}
    duplicate["subject"] = image["subject"] | {"PatientName": "Corrected^"}
    spool_directory = data_directory / "spool/v1"
    shutil.copyfile(spool_directory / image["file"], spool_directory / duplicate["file"])
    with connect_database(database_url) as connection:
        tables = {table.name: table for table in reflect_tables(connection)}
        connection.execute(tables["images"].insert(), duplicate)
        connection.execute(tables["reviews"].insert(), review | {"id": 1000, "comment": "later"})
        connection.exec_driver_sql(f"UPDATE studies SET review_id = 1000 WHERE id = {signed['id']}")

    harness = ServiceHarness(tmp_path, release_directory / "bundle", [build_destination(pacs)])
    assert parse_states(harness.run_command("status"))["SIGNED"] == "reopened"
    with harness.run():
        (result, *_) = pacs.wait_for_results(delivered["uid"])
    assert (result.PatientName, result.InstanceNumber) == ("Corrected^", 2)
