"""A Python environment that has a bundle's required packages, and neither Antrum nor others."""

import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement


def create_isolated_environment(directory, package_names):
    """Link these installed packages and their dependencies into a new environment.

    Return the path of its interpreter.
    """
    venv.create(directory, symlinks=True)
    site_packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(directory)}))
    pending, visited = [Requirement(name) for name in package_names], set()
    while pending:
        requirement = pending.pop()
        if (key := (requirement.name, *sorted(requirement.extras))) in visited:
            continue
        visited.add(key)
        package = distribution(requirement.name)
        for name in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site_packages / name).exists():
                (site_packages / name).symlink_to(package.locate_file(name))
        pending += [
            dependency
            for dependency in map(Requirement, package.requires or ())
            if not dependency.marker
            or any(
                dependency.marker.evaluate({"extra": each}) for each in ("", *requirement.extras)
            )
        ]
    return directory / "bin/python"
