"""`antrum label`: install MONAI Label once, and run it until it is stopped."""

import os
import signal
import site
import subprocess
import sys
import sysconfig
import venv
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from plugin.auth.tokens import MONAI_LABEL_TOKEN_NAME, create_token, revoke_token
from plugin.core.addresses import is_loopback
from plugin.core.errors import ApplicationError
from plugin.core.events import Principal
from plugin.core.settings import WebConfig
from plugin.database.tables import TokenScope
from plugin.monai_label import client
from plugin.storage.installation import Installation

_PACKAGE_DIRECTORY = Path(__file__).parents[1] / "monai_label"
_STOP_TIMEOUT_SECONDS = 10


@dataclass(frozen=True)
class LabelServerConfig:
    """Where MONAI Label is installed, and where it listens."""

    environment_directory: Path
    port: int
    host: str = "127.0.0.1"
    """On an address other than loopback, it serves HTTPS with the certificate of [web.tls]."""

    @property
    def uses_tls(self) -> bool:
        return not is_loopback(self.host)

    @property
    def url(self) -> str:
        return _build_url(self.host, self.port, uses_tls=self.uses_tls)


def run_monai_label(
    installation: Installation,
    config: LabelServerConfig,
    principal: Principal,
    print_message: Callable[[str], None],
) -> int:
    """Run MONAI Label until SIGTERM or SIGINT, and return its exit status."""
    with start_monai_label(installation, config, principal, print_message) as server:
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(signal_number, lambda *_: server.terminate())
        print_message(f"MONAI Label is starting at {config.url}/. Reviewers log in there.")
        print_message("Each program needs a token from `antrum token create NAME --label`.")
        return max(server.wait(), 0)


@contextmanager
def start_monai_label(
    installation: Installation,
    config: LabelServerConfig,
    principal: Principal,
    print_message: Callable[[str], None],
    *,
    web_port: int | None = None,
    log_file: IO[bytes] | None = None,
) -> Iterator[subprocess.Popen[bytes]]:
    """Install MONAI Label if necessary, yield its server process, and stop that afterwards.

    `web_port` overrides the port of Antrum's API. `log_file` receives the server's output.
    """
    web = installation.settings.web
    server_arguments = _build_server_arguments(config, web)
    api_host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(web.host, web.host)
    api_url = _build_url(api_host, web_port or web.port, uses_tls=web.tls is not None)
    database = installation.database
    with ExitStack() as stack:
        temporary_directory = stack.enter_context(
            installation.lock_exclusively("monai-label", "`antrum label` is already running here.")
        )
        python = install_monai_label(config.environment_directory, print_message)
        with suppress(ApplicationError):  # a killed launcher leaves its token
            revoke_token(database, MONAI_LABEL_TOKEN_NAME, principal)
        token = create_token(database, MONAI_LABEL_TOKEN_NAME, TokenScope.LABEL, principal)
        stack.callback(revoke_token, database, MONAI_LABEL_TOKEN_NAME, principal)
        environment = os.environ | {
            client.TOKEN_VARIABLE: token,
            client.CERTIFICATE_VARIABLE: str(web.tls.certificate.absolute()) if web.tls else "",
            client.URL_VARIABLE: api_url,
            "FASTAPI_OTEL_AUTO_CONFIGURE": "false",
            "MONAI_LABEL_APP_DIR": str(_PACKAGE_DIRECTORY / "app"),
            "MONAI_LABEL_STUDIES": api_url,
            "MONAI_LABEL_SESSIONS": "false",
            "MONAI_LABEL_AUTO_UPDATE_SCORING": "false",
            "MONAI_LABEL_TRACKING_ENABLED": "false",
            "PYTHONPATH": "",  # MONAI Label fails to start a task without one
            "TMPDIR": str(temporary_directory.absolute()),  # for its uploads and images
        }
        # The server exits when its stdin closes, so it cannot outlive this process.
        server = subprocess.Popen(
            [str(python), "-m", "plugin.monai_label.server", *server_arguments],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=environment,
            cwd=temporary_directory,
            umask=0o077,
        )
        stack.enter_context(server)
        stack.callback(_stop_server, server)
        yield server


def install_monai_label(directory: Path, print_message: Callable[[str], None]) -> Path:
    """Create or update the virtual environment `directory`, and return its interpreter's path.

    Its own packages precede Antrum's on `sys.path`.
    """
    python, stamp_path = directory / "bin/python", directory / "installed.txt"
    requirements_path = _PACKAGE_DIRECTORY / "requirements.txt"
    expected_stamp = f"{sys.version}\n{requirements_path.read_text()}"
    if not stamp_path.exists() or stamp_path.read_text() != expected_stamp:
        if directory.exists() and any(directory.iterdir()) and not stamp_path.exists():
            raise ApplicationError(f"{directory} holds other files. Choose another --environment.")
        print_message(f"Installing MONAI Label in {directory}.")
        venv.create(directory, clear=True, symlinks=True)
        stamp_path.touch()
        pip_command = [sys.executable, "-m", "pip", "--python", str(python), "install", "--quiet"]
        if subprocess.run(
            [*pip_command, "--no-deps", "--requirement", requirements_path]
        ).returncode:
            raise ApplicationError("pip could not install MONAI Label. Its own message is above.")
        stamp_path.write_text(expected_stamp)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    inherited_paths = [*site.getsitepackages(), str(_PACKAGE_DIRECTORY.parents[1])]
    (site_packages / "antrum.pth").write_text("\n".join(inherited_paths) + "\n")
    return python


def _build_server_arguments(config: LabelServerConfig, web: WebConfig) -> list[str]:
    """Return the server's command-line arguments. Raise ApplicationError if `web` is unsuitable."""
    if web.tls and web.tls.trusted:
        raise ApplicationError(
            "MONAI Label has no client certificate, which [web.tls] trusted demands."
        )
    arguments = [config.host, str(config.port)]
    if not config.uses_tls:
        return arguments
    if web.tls is None:
        raise ApplicationError(
            f"--host {config.host} is not a loopback address, so it needs [web.tls]. Without TLS, "
            "passwords and frames would cross the network unencrypted."
        )
    certificate, key = web.tls.certificate.absolute(), web.tls.key.absolute()
    return [*arguments, f"--certificate={certificate}", f"--key={key}"]


def _build_url(host: str, port: int, *, uses_tls: bool) -> str:
    return f"{'https' if uses_tls else 'http'}://{f'[{host}]' if ':' in host else host}:{port}"


def _stop_server(server: subprocess.Popen[bytes]) -> None:
    server.terminate()
    try:
        server.wait(_STOP_TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired:
        server.kill()
