"""Exporting the network to ONNX, and running it on ONNX Runtime.

The network is split into four graphs, each with a batch size that fits the CPU cache. The
normalisation and the backbone's early layers have large feature maps, and take small batches. The
late layers have many weights, and take larger ones. The head takes all regions of a frame.
"""

import io
import warnings
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import onnxruntime
import torch
from torch import Tensor, nn

from monai_bundle.core.constants import FRAME_FEATURE_COUNT, REGION_COUNT
from monai_bundle.frames.pixels import Pixels
from monai_bundle.inference.network import FeatureExtractor, Network

type GraphSource = bytes | str | Path
"""A serialised ONNX model, or its path."""

_EARLY_BATCH_PIXELS = 224**2  # summed over the regions of a batch
_LATE_BATCH_FACTOR = 4


@torch.no_grad()
def export_feature_extractor(feature_extractor: FeatureExtractor) -> list[bytes]:
    """Return the serialised graphs of the normalisation, the early layers and the late layers."""
    size = feature_extractor.input_size
    example_input, graphs = torch.zeros(1, 3, size, size), []
    for stage in (
        feature_extractor.normalise_input,
        feature_extractor.run_early_layers,
        feature_extractor.run_late_layers,
    ):
        graphs.append(export_function(feature_extractor.eval(), stage, input=example_input))
        example_input = stage(example_input)
    return graphs


def export_head(network: Network) -> bytes:
    """Return the serialised graph of `network.run_head`."""
    side = network.features.map_size
    inputs = {"input": torch.zeros(REGION_COUNT, network.features.channel_count, side, side)}
    if network.whole_frame:
        inputs["frame_features"] = torch.zeros(FRAME_FEATURE_COUNT)
    return export_function(network, network.run_head, **inputs)


class OnnxGraph:
    """A single-threaded ONNX Runtime session with one input and one output."""

    def __init__(self, model: GraphSource) -> None:
        self._model = model
        self._session = _create_session(model)

    def __reduce__(self) -> tuple[type, tuple[GraphSource]]:
        return type(self), (self._model,)  # for a DataLoader's worker processes

    def __call__(self, batch: np.ndarray) -> np.ndarray:
        output: np.ndarray = self._session.run(None, {"input": batch})[0]
        return output

    def run_on_image(self, pixels: Pixels) -> np.ndarray:
        """Return the output for one image of shape (height, width, 3), without the batch axis."""
        return np.asarray(
            self(np.ascontiguousarray(pixels.transpose(2, 0, 1)[None], np.float32))[0]
        )


class OnnxHead:
    """The graph of `Network.run_head`, which may or may not take whole-frame features."""

    def __init__(self, model: GraphSource) -> None:
        self._session = _create_session(model)
        self._input_names = [graph_input.name for graph_input in self._session.get_inputs()]

    def __call__(self, feature_maps: np.ndarray, frame_features: np.ndarray | None) -> np.ndarray:
        inputs = dict(zip(self._input_names, (feature_maps, frame_features), strict=False))
        output: np.ndarray = self._session.run(None, inputs)[0]
        return output


class NormalisationGraph(OnnxGraph):
    """Maps uint8 regions to the backbone's input, of shape (n_regions, 3, size, size)."""

    def __init__(self, model: GraphSource) -> None:
        super().__init__(model)
        size: int = self._session.get_inputs()[0].shape[-1]
        self._input_size = size, size
        self.batch_size = max(_EARLY_BATCH_PIXELS // size**2, 1)

    def __call__(self, batch: Pixels) -> np.ndarray:
        # Bilinear, as in FeatureExtractor. Resizing inside the graph takes three times as long.
        resized = cv2.dnn.blobFromImages(list(batch.astype(np.float32)), size=self._input_size)
        return super().__call__(resized)


class OnnxFeatureExtractor:
    """Maps uint8 regions to feature maps of shape (n_regions, n_channels, side, side)."""

    def __init__(self, normalisation: GraphSource, early: GraphSource, late: GraphSource) -> None:
        self._normalisation = NormalisationGraph(normalisation)
        self._early, self._late = OnnxGraph(early), OnnxGraph(late)

    def __call__(self, regions: Pixels) -> np.ndarray:
        batch_size = _LATE_BATCH_FACTOR * self._normalisation.batch_size
        return _run_in_batches(self._run_all_graphs, regions, batch_size)

    def _run_all_graphs(self, regions: Pixels) -> np.ndarray:
        batch_size = self._normalisation.batch_size
        return self._late(_run_in_batches(self._run_early_graphs, regions, batch_size))

    def _run_early_graphs(self, regions: Pixels) -> np.ndarray:
        return self._early(self._normalisation(regions))


class OnnxNetwork:
    """`Network.forward` on ONNX Runtime, for uint8 regions. It always runs on the CPU."""

    def __init__(self, features: OnnxFeatureExtractor, head: OnnxHead) -> None:
        self.features, self.head = features, head

    def __call__(self, image: Tensor, frame_features: Tensor | None = None) -> Tensor:
        feature_maps = self.features(image.numpy(force=True).transpose(0, 2, 3, 1))
        features = None if frame_features is None else frame_features.numpy(force=True)
        return torch.from_numpy(self.head(feature_maps, features))


def _create_session(model: GraphSource) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1  # callers parallelise over images
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"])


def _run_in_batches(
    function: Callable[[np.ndarray], np.ndarray], inputs: np.ndarray, batch_size: int
) -> np.ndarray:
    starts = range(0, len(inputs), batch_size)
    return np.concatenate([function(inputs[start : start + batch_size]) for start in starts])


class _FunctionModule(nn.Module):
    """Wraps `function` for the exporter, which needs a module that owns the function's weights."""

    def __init__(self, owner: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.owner = owner
        self.forward = function


def export_function(owner: nn.Module, function: Callable[..., Tensor], **inputs: Tensor) -> bytes:
    """Return the serialised graph of `function`, whose weights `owner` holds.

    `inputs` are examples of its arguments, in order. The one named `input` has any batch size.
    """
    buffer = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        # The TorchScript exporter: the dynamo one takes five times as long and embeds source paths.
        torch.onnx.export(
            _FunctionModule(owner, function).eval(),
            tuple(inputs.values()),
            buffer,  # type: ignore[arg-type]
            input_names=list(inputs),
            dynamic_axes={"input": {0: "regions"}},
            opset_version=17,
            dynamo=False,
        )
    return buffer.getvalue()
