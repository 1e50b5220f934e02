"""Imported once by the fork server, so that the worker processes share its memory."""

import atexit
import gc
import os

gc.disable()  # the imports create no garbage, and collection takes a fifth of their time

from pydicom.sr.codedict import codes
from pydicom.uid import SecondaryCaptureImageStorage

import monai_bundle.inference.loading  # noqa: F401
import plugin.reports.build  # noqa: F401
from plugin.core.logging import silence_libraries
from plugin.reports.rejection_note import build_rejection_note
from plugin.reports.report_data import InstanceReference

silence_libraries()
# highdicom reads the standard's tables when it makes its first object, which takes a second.
_reference = InstanceReference(SecondaryCaptureImageStorage, "1.2", "1.3")
build_rejection_note("1.1", {}, [_reference], codes.DCM.RejectedForQualityReasons, "1.4", 1)

gc.freeze()
gc.enable()
# This process holds nothing to save, and tearing torch down would delay a stop by seconds.
atexit.register(os._exit, 0)
