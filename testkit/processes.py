"""Ports, subprocesses and polling."""

import itertools
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

from typer.testing import CliRunner

from plugin.cli.main import app
from testkit import requirements

# Below the ephemeral port range, and disjoint for each pytest-xdist worker.
_ports = itertools.count(20000 + 1000 * int(os.environ.get("PYTEST_XDIST_WORKER", "gw9")[2:]))

ANY_FRAME = ("--sites", "any", "--light", "any")
"""The training options for synthetic frames, which show no real site or light mode."""


def find_free_port():
    for port in _ports:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def wait_until(condition, timeout_seconds=60):
    """Poll `condition`, and return its first truthy result."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, (
            f"the condition is still false after {timeout_seconds} s"
        )
        time.sleep(0.03)
    return result


def is_listening(port, host="127.0.0.1"):
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def run_process(*command, **options):
    """Run `command`, and return the CompletedProcess with its output as text."""
    command = [str(part) for part in command]
    return subprocess.run(
        command, capture_output=True, text=True, errors="replace", timeout=900, **options
    )


def run_antrum(*arguments, **options):
    """Run `antrum` in a subprocess, and return the CompletedProcess."""
    return run_process(sys.executable, "-m", "plugin", *arguments, **options)


def invoke_command(*arguments, input=None):
    """Run `antrum` in this process, to import MONAI only once. Return its Result, or raise."""
    return CliRunner().invoke(app, [str(part) for part in arguments], input, catch_exceptions=False)


@contextmanager
def run_server(arguments, port, log_path, env=None, timeout_seconds=120):
    """Yield a subprocess once it listens on `port`, and terminate it afterwards."""
    with log_path.open("ab") as output:
        process = subprocess.Popen(
            [str(part) for part in arguments], stdout=output, stderr=output, env=env
        )
    try:
        wait_until(lambda: is_listening(port) or process.poll() is not None, timeout_seconds)
        assert process.poll() is None, log_path.read_text()
        yield process
    finally:
        process.terminate()
        try:
            process.wait(15)
        finally:
            process.kill()


@contextmanager
def run_loopback_server(arguments, port, directory):
    """Like `run_server`, with loopback.c preloaded to restrict the server to 127.0.0.1."""
    library = directory / "loopback.so"
    source = Path(__file__).with_name("loopback.c")
    run_process(
        requirements.require_tool("cc"),
        "-shared",
        "-fPIC",
        "-o",
        library,
        source,
        "-ldl",
        check=True,
    )
    env = os.environ | {"LD_PRELOAD": str(library)}
    with run_server(arguments, port, directory / "server.log", env) as process:
        assert not is_listening(port, "127.0.0.2"), "it listens on every interface"
        yield process


def run_service(config, port):
    """Return a context manager that runs `antrum serve` in a subprocess."""
    return run_server(
        [sys.executable, "-m", "plugin", "serve", "--config", config],
        port,
        config.with_suffix(".log"),
    )
