"""The model: a MONAI bundle and the code that its configs refer to."""

import os

# ONNX Runtime reads this variable on import, so it is set before any module can import it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
