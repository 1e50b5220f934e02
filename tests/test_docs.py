"""The documentation's tables match the code, and its links resolve."""

import re
import tomllib
from itertools import batched
from typing import get_args

from pydantic import BaseModel
from pydicom.uid import UID, KeyObjectSelectionDocumentStorage
from pynetdicom.sop_class import StorageCommitmentPushModel

from dicom_listener import sop_classes, store_handler
from dicom_listener.client import query_retrieve
from dicom_listener.config import ClientTlsConfig, ServerTlsConfig
from plugin.core.result_types import ResultType
from plugin.core.settings import Settings
from testkit.requirements import ROOT

# pydicom 3.0 has no names for JPEG XL.
UID_NAMES = {
    "1.2.840.10008.1.2.4.110": "JPEG XL Lossless",
    "1.2.840.10008.1.2.4.111": "JPEG XL JPEG Recompression",
    "1.2.840.10008.1.2.4.112": "JPEG XL",
}


def read_table(heading):
    """Return the body rows of the first table under `heading` in docs/conformance.md."""
    text = (ROOT / "docs/conformance.md").read_text()
    section = re.split(rf"^#+ {heading}\n", text, flags=re.M)[1]
    lines = re.search(r"(^\|.*\n)+", section, re.M)[0].splitlines()[2:]
    return [[cell.strip() for cell in line.strip("|").split("|")] for line in lines]


def read_uids(heading):
    assert all(name == UID_NAMES.get(uid, UID(uid).name) for name, uid, *_ in read_table(heading))
    return tuple(uid for _, uid, *_ in read_table(heading))


def test_conformance_statement_lists_received_classes_syntaxes_and_statuses():
    assert read_uids("Receiving") == tuple(sop_classes.SYNTAXES_BY_CLASS)
    for _, uid, categories in read_table("Receiving"):
        documented_syntaxes = {
            syntax
            for category in categories.split(", ")
            for syntax in read_uids(f"Syntaxes for {category}")
        }
        assert documented_syntaxes == set(sop_classes.SYNTAXES_BY_CLASS[uid])
    statuses = [
        value
        for name, value in vars(store_handler).items()
        if name.isupper() and isinstance(value, int)
    ]
    assert [int(status, 16) for status, _ in read_table("Statuses")] == sorted(statuses)


def test_conformance_statement_lists_sent_classes():
    other_classes = (
        KeyObjectSelectionDocumentStorage,
        StorageCommitmentPushModel,
        query_retrieve.FIND_CLASS,
        query_retrieve.MOVE_CLASS,
        query_retrieve.GET_CLASS,
    )
    assert read_uids("Sending") == (*(each.sop_class_uid for each in ResultType), *other_classes)


def find_nested_model(annotation):
    """Return the settings model in a field's type, such as `tuple[Model, ...]`, or None."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_nested_model, get_args(annotation))), None)


def list_settings_by_section(model=Settings, section="Settings"):
    """Yield (heading in docs/settings.md, setting name). All TLS tables share one heading."""
    for name, field in model.model_fields.items():
        nested_model = find_nested_model(field.annotation)
        if not (nested_model and model is Settings):
            yield section, name
        if nested_model:
            heading = "TLS" if nested_model in (ClientTlsConfig, ServerTlsConfig) else name
            yield from list_settings_by_section(nested_model, heading)


def list_documented_settings():
    """Yield (heading, name) from the setting tables, and from the example of the TLS section."""
    _, *parts = re.split(r"^#{1,2} (.+)\n", (ROOT / "docs/settings.md").read_text(), flags=re.M)
    for heading, body in batched(parts, 2, strict=True):
        for rows in re.findall(r"^\| setting \|.*\n((?:\|.*\n)+)", body, re.M):
            for first_cell in re.findall(r"^\|([^|]*)", rows, re.M):
                yield from ((heading, name) for name in re.findall(r"`(\w+)`", first_cell))
        if heading == "TLS":
            example = tomllib.loads(re.search(r"```toml\n(.*?)```", body, re.S)[1])
            yield from ((heading, name) for name in example["listener"]["tls"])


def test_every_setting_is_documented_in_its_own_section():
    assert set(list_settings_by_section()) - set(list_documented_settings()) == set()


def test_every_documented_setting_exists_in_its_section():
    assert set(list_documented_settings()) - set(list_settings_by_section()) == set()


def test_links_have_existing_targets():
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"), ROOT / "monai_bundle/docs/README.md"):
        for file, anchor in re.findall(r"\]\(([^):#]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            if anchor:
                headings = re.findall(
                    r"^#+ (.*)", target.read_text().lower().replace("'", ""), re.M
                )
                assert anchor in [heading.replace(" ", "-") for heading in headings], (
                    page.name,
                    anchor,
                )
