"""The MONAI Label app. The server locates it by this file's name."""

import logging
import time
from http import HTTPStatus
from typing import Any

from monailabel.interfaces.app import MONAILabelApp
from monailabel.interfaces.tasks.infer_v2 import InferTask, InferType
from monailabel.interfaces.tasks.strategy import Strategy
from monailabel.interfaces.tasks.train import TrainTask
from starlette.exceptions import HTTPException

from plugin import __version__
from plugin.monai_label.client import get_json, request_context, send_request
from plugin.monai_label.datastore import AntrumDatastore, build_frame_path, get_label_names

JsonObject = dict[str, Any]


class AntrumApp(MONAILabelApp):  # type: ignore[misc]
    """A MONAI Label app that delegates storage, inference and training to Antrum's API."""

    def __init__(self, app_dir: str, studies: str, conf: dict[str, str]) -> None:
        description = "Gastroscopy frames. Not a certified medical device."
        super().__init__(app_dir, studies, conf, "Antrum", description, __version__)

    def init_datastore(self) -> AntrumDatastore:
        return AntrumDatastore()

    def init_infers(self) -> JsonObject:
        return {"antrum": _StoredResultInferTask()}

    def init_trainers(self) -> JsonObject:
        return {
            "antrum": _CandidateTrainTask(
                "Trains a candidate on the reviewed cases; does not activate it"
            )
        }

    def init_strategies(self) -> JsonObject:
        return {
            "doubt": _LeasingStrategy("The unreviewed image on which the model is least sure"),
            "random": _LeasingStrategy("A random unreviewed image"),
            "site_balanced": _LeasingStrategy("A random unreviewed image of each site in turn"),
        }

    def info(self) -> JsonObject:
        """Return the app's description, with the finding under review.

        Inference and sampling call this only for a `config` key, which the app does not have. They
        get an empty result, because the image counts are slow.
        """
        if request_context.get().path.startswith(("/infer/", "/activelearning/")):
            return {}
        return dict(super().info(), finding=get_json("model")["finding"])

    def infer(self, request: JsonObject, datastore: Any = None) -> JsonObject:
        """Return the frame's result. The base class would treat the image ID as a local path."""
        file, result = self._infers["antrum"](request)
        return {"file": file, "params": result}

    def next_sample(self, request: JsonObject) -> JsonObject:
        """Return the next frame to label. The base class would download it to get a local path."""
        name = request["strategy"]
        if not isinstance(name, str) or name not in self._strategies:
            raise HTTPException(
                HTTPStatus.NOT_FOUND, f"The strategies are: {', '.join(self._strategies)}."
            )
        return dict(self._strategies[name](request, self.datastore()))


class _StoredResultInferTask(InferTask):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(InferType.CLASSIFICATION, None, 2, "Antrum's result for a frame")

    def info(self) -> JsonObject:
        return dict(super().info(), labels=list(get_label_names().values()))

    def is_valid(self) -> bool:
        return True

    def __call__(self, request: JsonObject) -> tuple[None, JsonObject]:
        """Return no file, and the result. An indeterminate or rejected frame has no prediction."""
        result = get_json(f"{build_frame_path(request['image'])}/result")
        probability = result["probability"] or 0
        predictions = {
            "negative": [{"idx": 0, "label": "normal", "score": 1 - probability}],
            "positive": [{"idx": 1, "label": result["finding"], "score": probability}],
        }
        return None, result | {"prediction": predictions.get(result["outcome"], [])}


class _LeasingStrategy(Strategy):  # type: ignore[misc]
    def __call__(self, request: JsonObject, datastore: Any) -> JsonObject:
        keys = ("strategy", "skip", "restore_skipped")
        options = {key: request[key] for key in keys if key in request}
        return send_request("POST", "frames/next", json=options).json() or {}


class _CandidateTrainTask(TrainTask):  # type: ignore[misc]
    def stats(self) -> JsonObject:
        """Return the latest job's status. It is empty if there is none, or the user is blind."""
        try:
            return dict(get_json("training"))
        except HTTPException as error:
            if error.status_code in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND):
                return {}
            raise

    def __call__(self, request: JsonObject, datastore: Any) -> JsonObject:
        status: JsonObject = send_request("POST", "training").json()
        if request_context.get().session_secret is not None:
            return status  # the review page polls /info
        while status["state"] == "running":
            time.sleep(0.5)
            status = get_json("training")
        if status["state"] == "failed":
            raise HTTPException(HTTPStatus.BAD_REQUEST, status["message"])
        logging.getLogger(__name__).info(status["message"])
        return status
