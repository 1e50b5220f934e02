"""An audit record repository: rsyslog with mutual TLS, on loopback."""

from xml.etree import ElementTree

from testkit import requirements
from testkit.certificates import issue_certificates
from testkit.processes import find_free_port, run_server

_CONFIG = """
global(workDirectory="{directory}" defaultNetstreamDriverCAFile="{trusted}"
  defaultNetstreamDriverCertFile="{certificate}" defaultNetstreamDriverKeyFile="{key}")
module(load="imtcp" streamDriver.name="gtls" streamDriver.mode="1"
  streamDriver.authMode="x509/certvalid")
input(type="imtcp" address="127.0.0.1" port="{port}" ruleset="audit")
template(name="line" type="string" string="%pri% %msgid% %msg%\\n")
ruleset(name="audit") {{ action(type="omfile" file="{directory}/audit.log" template="line") }}
"""


class Rsyslog:
    """It keeps its default limit of 8 kB for a message. `settings` is the [atna] table for it."""

    def __init__(self, directory):
        self.directory, self.port = directory, find_free_port()
        tls = issue_certificates(directory, "rsyslog")
        self.settings = {"host": "127.0.0.1", "port": self.port, "tls": tls}
        self._config_path = directory / "rsyslog.conf"
        self._config_path.write_text(_CONFIG.format(directory=directory, port=self.port, **tls))
        (directory / "audit.log").touch()

    def run(self):
        """Return a context manager within which the server runs."""
        program, pid_path = requirements.require_tool("rsyslogd"), self.directory / "rsyslog.pid"
        arguments = [program, "-n", "-f", self._config_path, "-i", pid_path]
        return run_server(arguments, self.port, self.directory / "rsyslog.log")

    def read_messages(self):
        """Return the root element of each message that has been written completely."""
        lines = (self.directory / "audit.log").read_text().split("\n")[:-1]
        return [ElementTree.fromstring(line.removeprefix("85 IHE+RFC-3881 ")) for line in lines]
