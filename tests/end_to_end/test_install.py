"""The demonstration, start-up imports, and installation from a wheel or from git."""

import os
import site
import sys
import tomllib
from pathlib import Path

import pytest

import antrum
from monai_bundle.core.errors import BundleError
from plugin.core.errors import ApplicationError
from testkit import requirements
from testkit.harness import ServiceHarness
from testkit.processes import ANY_FRAME, invoke_command, run_process


def assert_demo_output(stdout, directory):
    assert "Suggests pale patches" in stdout
    assert "no pale patches seen" in stdout
    assert stdout.count("Demonstration, research only") == 2
    assert (directory / "regions.png").exists()


def test_demo_runs_and_serve_rejects_its_model(tmp_path):
    assert_demo_output(invoke_command("demo", "--out", tmp_path / "demo").stdout, tmp_path / "demo")
    with pytest.raises(ApplicationError, match="is a demonstration model"):
        invoke_command(
            "serve", "--config", ServiceHarness(tmp_path, tmp_path / "demo/bundle").config
        )
    with pytest.raises(ApplicationError, match="holds other files"):
        invoke_command("demo", "--out", tmp_path)


def test_demo_accepts_labelled_images(tmp_path, drawn, monkeypatch):
    monkeypatch.setattr("plugin.cli.service._wait_for_signal", lambda: None)
    options = ("--images", drawn, "--out", tmp_path / "demo", "--console")
    result = invoke_command("demo", *options, *ANY_FRAME)
    assert "Log in as demo" in result.stdout
    assert "Suggests atrophic gastritis" in result.stdout


def test_help_imports_no_heavy_library():
    imported = run_process(sys.executable, "-X", "importtime", "-m", "plugin", "--help").stderr
    assert " typer" in imported
    assert not any(f" {name}\n" in imported for name in ("numpy", "torch", "sqlalchemy", "pydicom"))


def test_docker_context_includes_every_package_of_wheel():
    project = tomllib.loads((requirements.ROOT / "pyproject.toml").read_text())
    packages = project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]
    patterns = (requirements.ROOT / ".dockerignore").read_text().split()
    assert [package for package in packages if f"!{package}" not in patterns] == []


def test_root_exception_covers_model_and_application_errors():
    assert issubclass(BundleError, antrum.AntrumError)
    assert issubclass(ApplicationError, antrum.AntrumError)


def install_package(requirement, directory):
    """Install only Antrum into a new environment, and return the names of the package's files.

    Its dependencies, about 5 GB, come from this environment.
    """
    run_process(sys.executable, "-m", "venv", "--without-pip", directory, check=True)
    pip = (sys.executable, "-m", "pip", "--python", directory / "bin/python")
    run_process(*pip, "install", "--no-deps", "--no-compile", requirement, check=True)
    (site_packages,) = directory.glob("lib/*/site-packages")
    # A directory in a .pth file joins sys.path, but its own .pth file for the checkout is not read.
    (site_packages / "dependencies.pth").write_text("\n".join(site.getsitepackages()))
    paths = (path.relative_to(site_packages) for path in site_packages.rglob("*"))
    return {path for path in paths if path.parts[0].isidentifier()}


@pytest.mark.install
def test_demo_runs_when_installed_from_git_and_wheel_has_same_files(tmp_path):
    requirements.require_file(requirements.ROOT / ".git")
    build = (sys.executable, "-m", "build", "--outdir", tmp_path / "dist", requirements.ROOT)
    run_process(*build, check=True)
    wheel_files = install_package(*(tmp_path / "dist").glob("*.whl"), tmp_path / "wheel")
    git_files = install_package(f"git+{requirements.ROOT.as_uri()}", tmp_path / "git")
    assert {Path("antrum/py.typed")} < git_files <= wheel_files  # a wheel has uncommitted files too

    options = {"cwd": tmp_path, "env": {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}}
    script = "import antrum; print(antrum.__file__)"
    assert str(tmp_path) in run_process(tmp_path / "git/bin/python", "-c", script, **options).stdout
    process = run_process(tmp_path / "git/bin/antrum", "demo", **options)
    assert process.returncode == 0, process.stderr
    assert_demo_output(process.stdout, tmp_path / "antrum-demo")
