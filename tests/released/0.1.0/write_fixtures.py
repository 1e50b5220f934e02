"""Write `fixtures.tar.xz` and `expected.json` with the code of Antrum 0.1.0.

Run it with an interpreter that has the release's dependencies. It takes about 3 minutes:

    git worktree add ../antrum-0.1.0 23263de
    python tests/released/0.1.0/write_fixtures.py ../antrum-0.1.0

UIDs, timestamps and secrets differ in each run. Do not regenerate the fixtures to make a test pass:
they represent data that installations have already stored.

This process imports nothing from Antrum. It uses the release's command line, DICOM and HTTP, and
runs the `*_PROGRAM` strings in subprocesses in the checkout. All frames are drawn, and all reviews
are scripted.
"""

import argparse
import hashlib
import html
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path

import pydicom
import requests
import sqlalchemy
from pydicom.encaps import encapsulate, get_frame
from pynetdicom import AE, AllStoragePresentationContexts, evt

OUTPUT_DIRECTORY = Path(__file__).resolve().parent
# A fixed, neutral path, because `models.origin` and audit events store absolute paths.
WORK_DIRECTORY = Path("/tmp/antrum-0.1.0")
CONFIG_PATH = WORK_DIRECTORY / "antrum.toml"
ARCHIVED_DIRECTORIES = ("bundle", "data", "backup", "inputs")
TIMEOUT_SECONDS = 60

USER_OPTIONS = {
    "admin": ("--role", "admin"),
    "reviewer": (),
    "second": (),
    "blind": ("--blind",),
    "disabled": (),
}
PASSWORDS = {name: f"test password of {name}" for name in USER_OPTIONS}
TOKEN_OPTIONS = {"send": (), "read": ("--read",), "label": ("--label",)}
EXPECTED_STATES = {
    "DELIVERED": "delivered",
    "DAMAGED": "delivered",
    "SKIPPED": "skipped",
    "REVIEWED": "reviewed",
    "DISPUTED": "reviewed",
    "SIGNED": "reviewed",
    "WITHDRAWN": "withdrawn",
    "CORRECTED": "delivered",
    "PENDING": "failed",
    "HELD-FIRST": "held",
    "HELD-SECOND": "held",
}

# `python -m plugin` with a neutral host name, because `images.service` stores it.
COMMAND_PROGRAM = """
import runpy, socket
socket.gethostname = lambda: "fixture-host"
runpy.run_module("plugin", run_name="__main__")
"""

DRAWING_PROGRAM = """
import sys
from pathlib import Path
import numpy as np
from PIL import Image
from plugin.demo.drawing import FINDING, draw_data_set, draw_frame

root = Path(sys.argv[1])
training = draw_data_set(root / "training", patients=13, frames=4)
(training / FINDING).rename(training / "atrophic")
# Label noise gives each level its own thresholds, and keeps probabilities from saturating.
for index in range(2):
    (training / f"atrophic/p{index}").rename(training / f"normal/p{index}")
    (training / f"normal/n{index}").rename(training / f"atrophic/n{index}")

for name in ("inputs", "candidates"):
    (root / name).mkdir()
Image.fromarray(draw_frame(2000, positive=True)).save(root / "inputs/positive.jpg", quality=90)
Image.fromarray(draw_frame(2001, positive=False)).save(root / "inputs/negative.jpg", quality=90)
Image.fromarray(draw_frame(2002, positive=True) // 16).save(root / "inputs/dark.jpg", quality=90)
np.save(root / "inputs/region.npy", draw_frame(2003, positive=True)[192:320, 64:192])

left, right = draw_frame(2011, positive=True), draw_frame(2011, positive=False)
spliced = np.concatenate([left[:, :300], right[:, 300:]], axis=1)
Image.fromarray(spliced).save(root / "inputs/spliced.jpg", quality=90)
for seed in range(3000, 3100):
    frame = draw_frame(seed, positive=seed % 2 == 0)
    Image.fromarray(frame).save(root / f"candidates/{seed}.jpg", quality=90)
"""

STUDIES_PROGRAM = """
import json, sys
from pathlib import Path
from plugin.demo.drawing import draw_frame
from plugin.demo.endoscope import gastroscopy

for study_number, (patient_id, seeds) in enumerate(json.load(sys.stdin).items(), 1):
    frames = [draw_frame(seed, positive=seed % 2 == 0) for seed in seeds]
    if patient_id == "DAMAGED":
        frames[-1] //= 16
    directory = Path(sys.argv[1]) / patient_id
    directory.mkdir(parents=True)
    for index, image in enumerate(gastroscopy(frames, patient_id)):
        image.AccessionNumber = f"A{study_number}"
        image.save_as(directory / f"{index}.dcm", enforce_file_format=True)
"""

BACKBONE_PROGRAM = """
import json, sys
from pathlib import Path
import numpy as np, torch
from monai_bundle.backbone_file import load_backbone
from monai_bundle.network import Features

features = Features(load_backbone(Path(sys.argv[1])), 96).requires_grad_(False)
region = torch.from_numpy(np.load(sys.argv[2])).float().permute(2, 0, 1)[None]
print(json.dumps([round(value, 6) for value in features(region).mean((2, 3))[0].tolist()]))
"""


class Release:
    """Runs subprocesses in the checkout of the release."""

    def __init__(self, checkout):
        self.checkout = checkout
        environment = os.environ | {
            "PYTHONPATH": str(checkout),
            "PYTHONDONTWRITEBYTECODE": "1",
            "ANTRUM_CONFIG": str(CONFIG_PATH),
            "LOGNAME": "operator",  # the actor of audit events
        }
        self._options = {"cwd": checkout, "env": environment, "text": True}

    def run_program(self, program, *arguments, stdin=None):
        command = [sys.executable, "-c", program, *map(str, arguments)]
        return subprocess.run(
            command, input=stdin, stdout=subprocess.PIPE, check=True, **self._options
        ).stdout

    def run_command(self, *arguments, stdin=None):
        return self.run_program(COMMAND_PROGRAM, *arguments, stdin=stdin)

    def predict_directory(self, directory):
        """Return the output of `predict --json`, by file name."""
        stdout = self.run_command(
            "predict", directory, "--bundle", WORK_DIRECTORY / "bundle", "--json"
        )
        results = map(json.loads, stdout.splitlines())
        return {Path(result.pop("path")).name: result for result in results}

    @contextmanager
    def run_service(self, base_url):
        def is_ready():
            assert process.poll() is None, f"The service exited with {process.returncode}."
            with suppress(requests.ConnectionError):
                return requests.get(f"{base_url}/readyz").ok

        command = [sys.executable, "-c", COMMAND_PROGRAM, "serve"]
        with subprocess.Popen(command, **self._options) as process:
            try:
                wait_until(is_ready, "the service to start")
                yield
            finally:
                process.terminate()


class ConsoleSession:
    def __init__(self, base_url, user_name):
        self._base_url, self._http = base_url, requests.Session()
        credentials = {"name": user_name, "password": PASSWORDS[user_name]}
        page = self._http.post(f"{base_url}/login", credentials)
        page.raise_for_status()
        self._csrf = re.search(r'name="csrf" value="([^"]*)"', page.text)[1]

    def post_form(self, path, **fields):
        self._http.post(self._base_url + path, {"csrf": self._csrf} | fields).raise_for_status()

    def get_attributes(self, study_id, prefix):
        """Return the attribute values that follow `prefix` on the page of study `study_id`."""
        page = self._http.get(f"{self._base_url}/studies/{study_id}").text
        return [html.unescape(value) for value in re.findall(f'{prefix}="([^"]*)"', page)]

    def save_review(self, study_id, labels=None, **fields):
        (seen,) = self.get_attributes(study_id, 'name="seen" value')
        fields |= {"action": "save", "seen": seen, "labels": json.dumps(labels or {})}
        self.post_form(f"/studies/{study_id}/review", **fields)

    def sign_study(self, study_id):
        (revision,) = self.get_attributes(study_id, 'name="revision" value')
        self.post_form(f"/studies/{study_id}/sign", revision=revision)


def wait_until(condition, description):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Timed out after {TIMEOUT_SECONDS} s waiting for {description}.")
        time.sleep(0.2)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def compute_sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def read_tables(data_directory):
    """Return the rows of every table by table name, with timestamps in ISO 8601."""
    engine = sqlalchemy.create_engine(f"sqlite:///{data_directory}/antrum.db")
    metadata = sqlalchemy.MetaData()
    with engine.begin() as connection:
        metadata.reflect(connection)
        tables = {
            name: list(connection.execute(table.select().order_by(*table.primary_key)).mappings())
            for name, table in sorted(metadata.tables.items())
        }
    engine.dispose()
    tables = {name: [dict(row) for row in rows] for name, rows in tables.items()}
    return json.loads(json.dumps(tables, default=datetime.isoformat))


def read_study(patient_id, **attributes):
    paths = sorted((WORK_DIRECTORY / "studies" / patient_id).iterdir())
    images = [pydicom.dcmread(path) for path in paths]
    for image in images:
        image.update(attributes)
    return images


def send_images(images, port):
    sender = AE("PACS")
    sender.add_requested_context(images[0].SOPClassUID, images[0].file_meta.TransferSyntaxUID)
    association = sender.associate("127.0.0.1", port, ae_title="ANTRUM")
    statuses = [association.send_c_store(image).Status for image in images]
    association.release()
    assert not any(statuses), f"C-STORE returned {statuses}."


def write_bundle(release):
    """Train the bundle, and add inputs whose outcome depends on its calibrated thresholds.

    Return the seeds of the assessed candidate frames, in ascending order of probability.
    """
    release.run_program(DRAWING_PROGRAM, WORK_DIRECTORY)
    release.run_command("train", WORK_DIRECTORY / "training", "--out", WORK_DIRECTORY / "bundle")
    rules = read_manifest()["rules"]
    results = release.predict_directory(WORK_DIRECTORY / "candidates")
    probabilities = {name: r["probability"] for name, r in results.items() if r["probability"]}
    for threshold, default in (("negative_below", 0.35), ("positive_above", 0.65)):
        for level in ("region", "image", "study"):
            assert rules[level][threshold] != default, f"{level}.{threshold} is {default}."
        midpoint = (rules["image"][threshold] + default) / 2
        distance, name = min((abs(p - midpoint), name) for name, p in probabilities.items())
        assert distance < 0.9 * abs(default - midpoint), f"No candidate is near {midpoint}."
        shutil.copyfile(
            WORK_DIRECTORY / "candidates" / name, WORK_DIRECTORY / f"inputs/{threshold}.jpg"
        )
    return [int(Path(name).stem) for name in sorted(probabilities, key=probabilities.get)]


def write_studies(release, ranked_seeds):
    """Give each patient distinct frames, chosen so that the model's outcomes differ."""
    seeds = {
        "DELIVERED": ranked_seeds[:3],
        "HELD-FIRST": ranked_seeds[3:6],
        "WITHDRAWN": ranked_seeds[6:9],
        "SKIPPED": ranked_seeds[9:10],
        "DISPUTED": ranked_seeds[35:38],
        "DAMAGED": ranked_seeds[-15:-10],
        "REVIEWED": ranked_seeds[-10:-6],
        "PENDING": ranked_seeds[-6:-3],
        "SIGNED": ranked_seeds[-3:],
    }
    release.run_program(STUDIES_PROGRAM, WORK_DIRECTORY / "studies", stdin=json.dumps(seeds))


def read_manifest():
    return json.loads((WORK_DIRECTORY / "bundle/configs/metadata.json").read_text())["antrum"]


def write_installation(release):
    """Write the data directory and its backup. Return the token secrets by scope."""
    pacs = AE("PACS")
    pacs.supported_contexts = AllStoragePresentationContexts
    server = pacs.start_server(
        ("127.0.0.1", 0), block=False, evt_handlers=[(evt.EVT_C_STORE, lambda _: 0)]
    )
    dicom_port, web_port = find_free_port(), find_free_port()
    CONFIG_PATH.write_text(f"""
        data_dir = "data"
        bundle = "bundle"
        scoring.workers = 1
        results.sheet = false
        web.port = {web_port}
        listener = {{ port = {dicom_port}, allowed_callers = ["PACS"], quiet_seconds = 2 }}
        [[destinations]]
        ae_title = "PACS"
        host = "127.0.0.1"
        port = {server.server_address[1]}
        rejection_notes = true
    """)
    for name, options in USER_OPTIONS.items():
        options = ("--full-name", f"{name.title()}^Test", *options)
        release.run_command("user", "add", name, *options, stdin=f"{PASSWORDS[name]}\n")
    release.run_command("user", "disable", "disabled")
    tokens = {
        scope: release.run_command("token", "create", f"{scope}-token", *options).strip()
        for scope, options in TOKEN_OPTIONS.items()
    }
    base_url = f"http://127.0.0.1:{web_port}"
    try:
        with release.run_service(base_url):
            create_delivered_studies(dicom_port, base_url)
            create_reviews(base_url, tokens["label"])
    finally:
        pacs.shutdown()
    # A summary image takes 4 MB, so only the undelivered studies have one.
    CONFIG_PATH.write_text(CONFIG_PATH.read_text().replace("sheet = false", "sheet = true"))
    with release.run_service(base_url):
        create_undelivered_studies(dicom_port)
    release.run_command("backup", WORK_DIRECTORY / "backup")
    return tokens


def read_studies():
    return {row["patient_id"]: row for row in read_tables(WORK_DIRECTORY / "data")["studies"]}


def wait_for_status(patient_id, status):
    """Wait until the study of `patient_id` has `status`, and no image is left to score."""

    def has_status():
        image_states = {image["state"] for image in read_tables(WORK_DIRECTORY / "data")["images"]}
        is_idle = not image_states & {"comparing", "waiting"}
        return is_idle and read_studies()[patient_id]["status"] == status

    wait_until(has_status, f"{patient_id} to be {status}")


def create_delivered_studies(port, base_url):
    for patient_id in ("DELIVERED", "DAMAGED", "REVIEWED", "DISPUTED", "SIGNED", "WITHDRAWN"):
        images = read_study(patient_id)
        if patient_id == "DAMAGED":  # its last image is dark, and the one before is truncated
            stream = get_frame(images[-2].PixelData, 0)
            images[-2].PixelData = encapsulate([stream[: len(stream) // 2]], has_bot=False)
        send_images(images, port)
        wait_for_status(patient_id, "delivered")
    send_images(read_study("SKIPPED", StudyDescription="Colonoscopy"), port)
    wait_for_status("SKIPPED", "skipped")

    send_images(read_study("WITHDRAWN", PatientID="CORRECTED", PatientName="CORRECTED^"), port)
    wait_for_status("CORRECTED", "held")
    ConsoleSession(base_url, "admin").post_form("/status/holds/1", keep="second")
    wait_for_status("CORRECTED", "delivered")
    wait_for_status("WITHDRAWN", "withdrawn")


def create_reviews(base_url, label_token):
    study_ids = {patient_id: study["id"] for patient_id, study in read_studies().items()}
    reviewer = ConsoleSession(base_url, "reviewer")
    frame_ids = reviewer.get_attributes(study_ids["REVIEWED"], "data-frame")
    result = json.loads(reviewer.get_attributes(study_ids["REVIEWED"], "data-result")[0])
    region = result["regions"][0]
    region["positive"] = region.pop("probability") < 0.5
    region = {key: region[key] for key in ("x", "y", "size", "positive")}
    marks = ("positive", "negative", "other", "unusable")
    labels = {frame_id: {"mark": mark} for frame_id, mark in zip(frame_ids, marks, strict=True)}
    labels[frame_ids[0]]["regions"] = [region]
    reviewer.save_review(
        study_ids["REVIEWED"],
        labels,
        outcome="positive",
        grade="C-2",
        histology="positive",
        comment="Scripted review.\nSecond line, with non-ASCII text: größer, 胃.",
    )

    ConsoleSession(base_url, "blind").save_review(study_ids["DISPUTED"], outcome="negative")
    ConsoleSession(base_url, "second").save_review(
        study_ids["DISPUTED"], outcome="positive", grade="C-1", comment="Scripted disagreement."
    )

    reviewer.save_review(study_ids["SIGNED"], outcome="positive", grade="O-1")
    reviewer.sign_study(study_ids["SIGNED"])
    wait_for_status("SIGNED", "reviewed")

    frame_id = reviewer.get_attributes(study_ids["DELIVERED"], "data-frame")[0]
    requests.put(
        f"{base_url}/api/frames/{frame_id}/label",
        json={"mark": "negative"},
        headers={"Authorization": f"Bearer {label_token}"},
    ).raise_for_status()
    response = requests.post(f"{base_url}/login", {"name": "unknown", "password": "incorrect"})
    assert response.status_code == 401, f"An unknown user's login returned {response.status_code}."
    wait_until(
        lambda: not any(d["due_at"] for d in read_tables(WORK_DIRECTORY / "data")["deliveries"]),
        "the outbox to be empty",
    )


def create_undelivered_studies(port):
    """The destination is down, so the first side of the hold also has queued results."""
    send_images(read_study("PENDING"), port)
    wait_for_status("PENDING", "failed")
    send_images(read_study("HELD-FIRST"), port)
    wait_for_status("HELD-FIRST", "failed")
    send_images(read_study("HELD-FIRST", PatientID="HELD-SECOND", PatientName="HELD-SECOND^"), port)
    wait_for_status("HELD-SECOND", "held")


def collect_expected_outputs(release, tokens):
    audit_head = release.run_command("audit", "head").strip()
    tables = read_tables(WORK_DIRECTORY / "data")
    assert read_tables(WORK_DIRECTORY / "backup") == tables | {"logins": []}
    assert tables.pop("alembic_version") == [{"version_num": "0001"}]
    states = {study["patient_id"]: study["status"] for study in tables["studies"]}
    assert states == EXPECTED_STATES, f"Unexpected study states: {states}."
    spool = WORK_DIRECTORY / "data/spool"
    backbone = release.checkout / "monai_bundle/models/narrow.safetensors"
    features = release.run_program(BACKBONE_PROGRAM, backbone, WORK_DIRECTORY / "inputs/region.npy")
    return {
        "audit_head": audit_head,
        "passwords": PASSWORDS,
        "tokens": tokens,
        "study_states": states,
        "bundle_hash": compute_sha256(WORK_DIRECTORY / "bundle/configs/metadata.json"),
        "manifest": read_manifest(),
        "predictions": release.predict_directory(WORK_DIRECTORY / "inputs"),
        "backbone": {"sha256": compute_sha256(backbone), "features": json.loads(features)},
        "spool": {
            str(path.relative_to(spool)): compute_sha256(path)
            for path in sorted(spool.rglob("*.dcm"))
        },
        "tables": tables,
    }


def write_archive():
    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", deep=False)

    # Preset 9 has a 64 MiB dictionary, so the copies of the bundle and the spool add little.
    with tarfile.open(OUTPUT_DIRECTORY / "fixtures.tar.xz", "w:xz", preset=9) as archive:
        for name in ARCHIVED_DIRECTORIES:
            archive.add(WORK_DIRECTORY / name, name, filter=remove_owner)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a checkout of Antrum 0.1.0")
    release = Release(parser.parse_args().checkout.resolve())
    WORK_DIRECTORY.mkdir(0o700)  # after a failed run, it is kept for inspection and must be removed
    write_studies(release, write_bundle(release))
    expected = collect_expected_outputs(release, write_installation(release))
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")
    write_archive()
    shutil.rmtree(WORK_DIRECTORY)


if __name__ == "__main__":
    main()
