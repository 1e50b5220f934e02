"""ADT messages for tests."""

import itertools

from plugin.adt.receiver import AdtReceiver
from plugin.core.interface_settings import AdtConfig

ADT_SETTINGS = {"allowed_addresses": ["127.0.0.1"], "assigning_authority": "HOSP"}

_message_numbers = itertools.count()


def build_adt(
    trigger="A08",
    ids="A^^^HOSP^MR",
    name="Roe^Jane",
    *,
    born="",
    sex="",
    prior=None,
    time="20200101120000+0000",
    character_set="",
    sender="HIS",
):
    """Return a message as text, with a new control ID."""
    segments = [
        f"MSH|^~\\&|{sender}|HOSP|ANTRUM|ENDO|{time}||ADT^{trigger}|M{next(_message_numbers)}|P|"
        f"2.5.1||||||{character_set}",
        f"EVN||{time}",
        f"PID|1||{ids}||{name}||{born}|{sex}",
        *([] if prior is None else [f"MRG|{prior}"]),
    ]
    return "\r".join(segments) + "\r"


def receive_adt(pipeline, message, **settings):
    """Hand `message` to a receiver on the pipeline's database, and return the fields of MSA."""
    receiver = AdtReceiver(pipeline.installation.database, AdtConfig(**ADT_SETTINGS | settings))
    content = message.encode() if isinstance(message, str) else message
    acknowledgement = receiver.handle_message(content, "127.0.0.1")
    return acknowledgement.decode("latin-1").split("\r")[1].split("|")
