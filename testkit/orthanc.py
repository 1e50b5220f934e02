"""A real Orthanc server on loopback."""

import io
import json
from contextlib import contextmanager

import pydicom
import requests

from testkit import requirements
from testkit.dicom import encode_dataset
from testkit.processes import find_free_port, is_listening, run_loopback_server, wait_until


class Orthanc:
    """An Orthanc process and its REST client. It sends to Antrum on `antrum_port`."""

    def __init__(self):
        self.dicom_port = find_free_port()
        self.http_port = find_free_port()
        self.antrum_port = find_free_port()
        self.url = f"http://127.0.0.1:{self.http_port}"
        self.destination = {"ae_title": "PACS", "host": "127.0.0.1", "port": self.dicom_port}
        self.http = requests.Session()

    @contextmanager
    def run(self, directory, *, routing=False, tls=False, **settings):
        """Run Orthanc. With `routing`, it uses both files of configs/orthanc, as users do."""
        directory = directory / "orthanc"
        directory.mkdir(exist_ok=True)
        config = json.loads((requirements.ROOT / "configs/orthanc/antrum.json").read_text())
        config["DicomModalities"]["antrum"] |= {"Port": self.antrum_port, "UseDicomTls": tls}
        config |= {
            "LuaScripts": [str(requirements.ROOT / "configs/orthanc/route-to-antrum.lua")]
            if routing
            else [],
            "Plugins": [
                str(requirements.require_file("/usr/share/orthanc/plugins/libOrthancDicomWeb.so"))
            ],
            "StorageDirectory": str(directory / "storage"),
            "IndexDirectory": str(directory / "storage"),
            "DicomAet": "PACS",
            "DicomPort": self.dicom_port,
            "HttpPort": self.http_port,
            "SyncStorageArea": False,
            **settings,
        }
        (directory / "orthanc.json").write_text(json.dumps(config))
        with run_loopback_server(
            [requirements.require_tool("Orthanc"), directory / "orthanc.json"],
            self.http_port,
            directory,
        ):
            wait_until(lambda: is_listening(self.dicom_port))
            yield self

    def send_request(self, method, path, **options):
        response = self.http.request(method, self.url + path, timeout=60, **options)
        assert response.ok, response.text
        return response

    def upload(self, images):
        """Store `images` in Orthanc, and return their Orthanc IDs."""
        return [
            self.send_request("POST", "/instances", data=encode_dataset(image)).json()["ID"]
            for image in images
        ]

    def send_to_antrum(self, images):
        self.send_request("POST", "/modalities/antrum/store", json=self.upload(images))

    def get_results(self, study_uid=""):
        """Return the objects from Antrum in the study, or by default in all studies."""
        query = {"StudyInstanceUID": study_uid, "Manufacturer": "Antrum"}
        instance_ids = self.send_request(
            "POST", "/tools/find", json={"Level": "Instance", "Query": query}
        ).json()
        return [
            pydicom.dcmread(
                io.BytesIO(self.send_request("GET", f"/instances/{instance_id}/file").content)
            )
            for instance_id in instance_ids
        ]

    def wait_for_results(self, study_uid, count=3):
        wait_until(lambda: len(self.get_results(study_uid)) >= count)
        return self.get_results(study_uid)
