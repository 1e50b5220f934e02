import os
import sys

from testkit.processes import run_process
from tests.monai_bundle.helpers import assert_graphs_match_network


def test_onnx_graphs_match_torch_network(bundle):
    assert_graphs_match_network(bundle)


def test_import_disables_onnx_runtime_telemetry():
    script = (
        "import os, sys\n"
        "class ImportSpy:\n"
        "    def find_spec(name, *_):\n"
        "        if name == 'onnxruntime': print(os.environ.get('ORT_DISABLE_TELEMETRY'))\n"
        "sys.meta_path.insert(0, ImportSpy)\n"
        "import monai_bundle.inference.graphs"
    )
    process = run_process(
        sys.executable, "-c", script, env=os.environ | {"ORT_DISABLE_TELEMETRY": "0"}
    )
    assert set(process.stdout.split()) == {"1"}
