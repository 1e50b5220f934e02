"""A bundle's scripts/ directory: this package's inference code, under the name `scripts`."""

import re
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from monai_bundle.inference.loading import PACKAGE_DIRECTORY, NetworkParameters

_SOURCE_PATTERNS = ("__init__.py", "core/*.py", "frames/*.py", "inference/*.py")
_PACKAGE_ONLY_FILES = {"backbone_file.py", "loading.py"}
_MODULE_PREFIX = re.compile(r"\bmonai_bundle(?=\.(core|frames|inference)\b)")

# Beyond MONAI's own requirements. Its commands need `fire` and `jsonschema`.
_REQUIRED_PACKAGES = (
    "fire",
    "imagecodecs",
    "joblib",
    "jsonschema",
    "onnxruntime",
    "opencv-python-headless",
    "pillow",
    "pydantic",
    "pydicom",
    "pytorch-ignite",
    "safetensors",
    "simplejpeg",
    "threadpoolctl",
    "xxhash",
)
_VIDEO_PACKAGES = ("av",)
_BACKBONE_PACKAGES = ("timm", "transformers")


def rename_modules(text: str) -> str:
    """Return source code or a config with the copied modules' names changed to `scripts`."""
    return _MODULE_PREFIX.sub("scripts", text)


def write_scripts(root: Path) -> None:
    """Copy the inference code to scripts/ in the bundle directory `root`."""
    for pattern in _SOURCE_PATTERNS:
        for path in PACKAGE_DIRECTORY.glob(pattern):
            if path.name not in _PACKAGE_ONLY_FILES:
                target_path = root / "scripts" / path.relative_to(PACKAGE_DIRECTORY)
                target_path.parent.mkdir(parents=True, exist_ok=True)
                target_path.write_text(rename_modules(path.read_text("utf-8")), "utf-8")


def get_package_versions(parameters: NetworkParameters) -> dict[str, dict[str, str]]:
    """Return the metadata's lists of the packages that the scripts need, as they are installed."""
    optional_names = _VIDEO_PACKAGES + (_BACKBONE_PACKAGES if parameters.external_backbone else ())
    optional_versions = {}
    for name in optional_names:
        with suppress(PackageNotFoundError):
            optional_versions[name] = version(name)
    return {
        "required_packages_version": {name: version(name) for name in _REQUIRED_PACKAGES},
        "extra_packages_version": optional_versions,
    }
