import runpy

import pytest

from dicom_listener import pynetdicom_patches
from dicom_listener.errors import IncompatiblePynetdicomError


@pytest.mark.parametrize(("owner", "name"), pynetdicom_patches.REQUIRED_ATTRIBUTES)
def test_import_fails_with_name_of_missing_attribute(monkeypatch, owner, name):
    monkeypatch.delattr(owner, name, raising=False)
    remaining_names = tuple(set(owner.__static_attributes__) - {name})
    monkeypatch.setattr(owner, "__static_attributes__", remaining_names)
    with pytest.raises(IncompatiblePynetdicomError, match=rf"has no {owner.__name__}\.{name},"):
        runpy.run_path(pynetdicom_patches.__file__)
