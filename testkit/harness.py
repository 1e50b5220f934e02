"""A service in the test's own process, with real sockets, workers and a database."""

import json
from contextlib import contextmanager

from sqlalchemy import select

from plugin.audit.history import iter_history
from plugin.core.settings import load_settings
from plugin.database import audit_chain
from plugin.database.status import derive_status
from plugin.database.tables import Study
from plugin.review.worklist import list_recent_studies
from plugin.service import Service, open_configured_bundle
from plugin.storage.installation import Installation
from testkit.processes import find_free_port, invoke_command, wait_until

PASSWORD = "correct horse battery"


def format_toml(value):
    """Return `value` as an inline TOML value."""
    if isinstance(value, dict):
        pairs = (f"{json.dumps(key)} = {format_toml(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return "[" + ", ".join(map(format_toml, value)) + "]"
    return json.dumps(value, default=str)


def build_destination(pacs, **options):
    """Return the [[destinations]] table for `pacs`."""
    return {"ae_title": pacs.ae_title, "host": "127.0.0.1", "port": pacs.port, **options}


class ServiceHarness:
    """An installation in `directory` with a settings file, and helpers to run and inspect it."""

    def __init__(self, directory, bundle, destinations=(), listener=None, web=None, **settings):
        defaults = {"port": find_free_port(), "allowed_callers": ["PACS"], "quiet_seconds": 1.2}
        listener = defaults | (listener or {})
        web = {"port": find_free_port()} | (web or {})
        values = {
            "data_dir": "data",
            "scoring": {"workers": 1},
            "listener": listener,
            "web": web,
            "destinations": list(destinations),
            **({"bundle": bundle} if bundle else {}),
            **settings,
        }
        self.config = directory / "antrum.toml"
        self.config.write_text(
            "".join(f"{key} = {format_toml(value)}\n" for key, value in values.items())
        )
        self.port = listener["port"]
        self.url = f"http://127.0.0.1:{web['port']}"
        self.installation = Installation.open(load_settings(self.config))
        self.database = self.installation.database

    @contextmanager
    def run(self):
        """Run the service. Afterwards, verify the audit chain and every study's status."""
        with Service(self.installation, open_configured_bundle(self.installation.settings)).run():
            yield self
        with self.database.begin_read() as session:
            assert audit_chain.verify_chain(session).error is None
            for study in session.scalars(select(Study)):
                assert study.status == derive_status(study), "its status was not updated"

    def get_events(self, event_type):
        """Return the details and the actor of each audit event of `event_type`, oldest first."""
        with self.database.begin_read() as session:
            entries = (
                entry for entry in iter_history(session, None, None) if entry["kind"] == event_type
            )
            return [json.loads(entry["details"]) | {"actor": entry["actor"]} for entry in entries]

    def run_command(self, *arguments, **options):
        """Run an `antrum` command on this installation, and return its stdout."""
        return invoke_command(*arguments, "--config", self.config, **options).stdout

    def add_user(self, name="reviewer", *options):
        """Add a user, who is a reviewer unless `options` give a role."""
        role = () if "--role" in options else ("--role", "reviewer")
        self.run_command("user", "add", name, *role, *options, input=f"{PASSWORD}\n")

    def create_token(self, *options, name="gateway"):
        """Create a token, and return it as HTTP headers."""
        token = self.run_command("token", "create", name, *options).strip()
        return {"Authorization": f"Bearer {token}"}

    def get_studies(self):
        """Return the study summaries, oldest first."""
        with self.database.begin_read() as session:
            return list_recent_studies(session, 500)[::-1]

    def wait_for_states(self, *states):
        """Wait until the studies have exactly `states`, oldest first, and return them."""
        wait_until(lambda: tuple(study.state for study in self.get_studies()) == states)
        return self.get_studies()
