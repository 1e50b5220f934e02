"""Run in a network namespace that has only loopback, with every attempt to connect recorded."""

import os
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path

from testkit import requirements
from testkit.processes import run_process

CONTROL_PORT = 9


def test_product_connects_only_to_configured_hosts(tmp_path, drawn):
    unshare_command = [requirements.require_tool("unshare"), "--map-root-user", "--net"]
    if run_process(*unshare_command, "true").returncode:
        requirements.skip_or_fail("network namespaces")
    trace_path = tmp_path / "trace"
    strace = [
        requirements.require_tool("strace"),
        "-f",
        "--seccomp-bpf",
        "-qq",
        "-o",
        trace_path,
        "-e",
        "signal=none",
    ]
    process = run_process(
        *unshare_command,
        *("sh", "-c", '"$0" link set lo up && exec "$@"', requirements.require_tool("ip")),
        *(*strace, "-s", "0", "-e", "trace=connect,sendto,sendmsg,sendmmsg"),
        *(sys.executable, "-m", __name__, tmp_path, drawn),
        cwd=requirements.ROOT,
        # Libraries disable telemetry in CI, so neither CI nor the tests' opt-out is inherited.
        env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)},
    )
    assert process.returncode == 0, process.stderr
    attempted_addresses = re.findall(
        r'sin6?_port=htons\((\d+)\).*?"([^"]*)"', trace_path.read_text()
    )
    configured_ports = {*process.stdout.splitlines()[-1].split(), str(CONTROL_PORT)}
    # getaddrinfo asks the kernel for a route this way, which sends nothing.
    assert set(attempted_addresses) - {("0", "0.0.0.0"), ("0", "::")} == {
        (port, "127.0.0.1") for port in configured_ports
    }
    # Names may be looked up through a daemon's socket too.
    assert not re.search(r'sun_path="[^"]*resolve', trace_path.read_text())


def exercise_product(directory, data_directory):
    from plugin.demo.pacs import EmbeddedPacs
    from testkit.console import ConsoleClient
    from testkit.dicom import build_study
    from testkit.harness import ServiceHarness, build_destination
    from testkit.processes import ANY_FRAME, run_antrum, run_service

    bundle = directory / "bundle"
    run_antrum("train", data_directory, "--out", bundle, "--no-evaluate", *ANY_FRAME, check=True)
    run_antrum("predict", next(data_directory.glob("*/*")), "--bundle", bundle, check=True)
    with EmbeddedPacs() as pacs:
        harness = ServiceHarness(directory, bundle, [build_destination(pacs)])
        with run_service(harness.config, harness.port):
            pacs.send_images(build_study(), harness.port)
            harness.wait_for_states("delivered")
            ConsoleClient(harness).open_study(1).save("accept")
    with suppress(OSError):  # a positive control for the trace
        socket.create_connection(("127.0.0.1", CONTROL_PORT))
    print(pacs.port, harness.port, harness.installation.settings.web.port)


if __name__ == "__main__":
    exercise_product(*map(Path, sys.argv[1:]))
