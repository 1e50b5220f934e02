"""The HL7 and FHIR peer in peers/record-system.js, and the validators of both formats."""

import re
from contextlib import contextmanager

import requests
from hl7apy.consts import VALIDATION_LEVEL
from hl7apy.parser import parse_message

from testkit import requirements
from testkit.certificates import issue_certificates
from testkit.processes import find_free_port, run_server


class RecordSystem:
    """`hl7`, `hl7_tls` and `fhir` are its [[destinations]] tables."""

    def __init__(self, directory):
        self.ports = http_port, mllp_port, tls_port = [find_free_port() for _ in range(3)]
        self.tls = issue_certificates(directory)
        self.url = f"http://127.0.0.1:{http_port}"
        self.hl7 = {"name": "hl7", "protocol": "hl7", "host": "127.0.0.1", "port": mllp_port}
        self.hl7_tls = self.hl7 | {"port": tls_port, "tls": self.tls}
        self.fhir = {"name": "fhir", "protocol": "fhir", "url": f"{self.url}/fhir"}

    def send_request(self, path, body=None):
        method = "POST" if body else "GET"
        return requests.request(method, f"{self.url}/{path}", json=body, timeout=30).json()

    def get_messages(self):
        """Return the HL7 messages that it has received, after strict validation."""
        messages = self.send_request("messages")
        for message in messages:
            # hl7apy limits all of OBX-5 to 199 characters, even encapsulated data.
            shortened = re.sub(r"(?<=\^Base64\^.{100})[^|]*", "", message)
            parse_message(shortened, validation_level=VALIDATION_LEVEL.STRICT).validate()
        return messages

    def get_transactions(self):
        """Return the Bundles that it has received, after validation by all three validators."""
        bundles = self.send_request("transactions")
        for bundle in bundles:
            errors = self.send_request("validate", bundle)
            assert errors == {"medplum": [], "fhir": [], "schema": []}, errors
        return bundles

    def get_resources(self, resource_type):
        bundle = self.send_request(f"fhir/{resource_type}")
        return [entry["resource"] for entry in bundle.get("entry", ())]


@contextmanager
def run_record_system(directory):
    script = requirements.require_file(requirements.ROOT / ".cache/peers/record-system.js")
    system = RecordSystem(directory)
    tls_files = [system.tls[name] for name in ("certificate", "key", "trusted")]
    command = [requirements.require_tool("node"), script, *system.ports, *tls_files]
    with run_server(command, system.ports[0], directory / "record-system.log"):
        yield system


def get_fields(message, name):
    """Return the field `name`, such as "OBX-11", of each such segment. It stays escaped."""
    segment_name, number = name.split("-")
    index = int(number) - (segment_name == "MSH")
    segments = (line.split("|") for line in message.split("\r"))
    return ["".join(fields[index : index + 1]) for fields in segments if fields[0] == segment_name]
