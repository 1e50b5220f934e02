"""requirements.lock agrees with pyproject.toml. `make lock` updates it."""

import re
import tomllib

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from testkit.requirements import ROOT


def test_lock_file_satisfies_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = (project["optional-dependencies"][name] for name in ("video", "postgresql", "cluster"))
    pins = dict(re.findall(r"^([\w.-]+)==(\S+)", (ROOT / "requirements.lock").read_text(), re.M))
    for requirement in map(Requirement, sum(extras, project["dependencies"])):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement
