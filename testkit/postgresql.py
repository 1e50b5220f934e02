"""A temporary PostgreSQL server on loopback."""

import itertools
import os
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psycopg
from sqlalchemy import make_url

from testkit import requirements
from testkit.processes import find_free_port, run_process, wait_until


class PostgresqlServer:
    """A new database cluster in `directory`."""

    def __init__(self, directory):
        candidates = sorted(Path("/usr/lib/postgresql").glob("*/bin/pg_ctl"))
        self._pg_ctl_path = candidates[-1] if candidates else requirements.require_tool("pg_ctl")
        self._directory = directory
        self._port = find_free_port()
        self._database_numbers = itertools.count()
        self._user = "postgres" if os.geteuid() == 0 else None  # pg_ctl refuses to run as root
        if self._user:
            shutil.chown(directory, self._user)
        self._run_pg_ctl("init", "--options", "-U antrum -A trust -E UTF8 --no-sync")

    def _run_pg_ctl(self, *arguments):
        arguments = (*arguments, "-D", self._directory / "data")
        process = run_process(self._pg_ctl_path, *arguments, user=self._user, cwd=self._directory)
        assert process.returncode == 0, process.stderr

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._directory}"
        self._run_pg_ctl("start", "--options", options, "--log", self._directory / "log")

    def crash(self):
        self._run_pg_ctl("stop", "--mode", "immediate")

    def create_database(self):
        """Create an empty database, and return its URL."""
        server_url = f"postgresql://antrum@127.0.0.1:{self._port}"
        name = f"t{next(self._database_numbers)}"
        with psycopg.connect(f"{server_url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{server_url}/{name}"


@contextmanager
def run_postgresql():
    """Yield a running PostgresqlServer."""
    with tempfile.TemporaryDirectory() as directory:
        server = PostgresqlServer(Path(directory))
        server.start()
        try:
            yield server
        finally:
            server.crash()


@contextmanager
def run_pgbouncer(database_url):
    """Yield the URL of the database through PgBouncer, with one pooled connection."""
    url, port = make_url(database_url), find_free_port()
    user = "postgres" if os.geteuid() == 0 else None  # PgBouncer refuses to run as root
    with tempfile.TemporaryDirectory() as directory:
        config_path, log_path = Path(directory, "pgbouncer.ini"), Path(directory, "log")
        config_path.write_text(
            f"[databases]\n* = host={url.host} port={url.port} user={url.username}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = any\npool_mode = transaction\ndefault_pool_size = 1\n"
        )
        if user:
            shutil.chown(directory, user)
        command = [requirements.require_tool("pgbouncer"), config_path]
        with log_path.open("w") as log, subprocess.Popen(command, user=user, stderr=log) as process:
            try:
                wait_until(lambda: "process up" in log_path.read_text())
                yield url.set(port=port).render_as_string()
            finally:
                process.kill()
