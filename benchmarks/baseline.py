"""The baseline: the same packages at their defaults, with no OOD filter, fsync or audit log.

    python -m benchmarks.baseline PORT PACS_PORT QUIET_SECONDS

Its head is fitted on noise. That has the same run time, and its predictions are not used.
"""

import sys
import threading
from collections import defaultdict

import highdicom as hd
import numpy as np
import torch
from monai import transforms
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.uid import ComprehensiveSRStorage, generate_uid
from pygam import LogisticGAM
from pynetdicom import AE, ALL_TRANSFER_SYNTAXES, evt
from pynetdicom.events import Event
from pynetdicom.sop_class import VLEndoscopicImageStorage

from monai_bundle.inference.backbone_file import load_backbone
from monai_bundle.training.config import WIDE_BACKBONE_PATH


class BaselineModel:
    """The paper's architecture in eager torch and pyGAM."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        self.crop_regions = transforms.Compose(
            [
                transforms.EnsureChannelFirst(channel_dim=-1),
                transforms.RandSpatialCropSamples(128, num_samples=20),
                transforms.Resize((224, 224), mode="bilinear"),
            ]
        )
        self.network = load_backbone(WIDE_BACKBONE_PATH)
        self.cca = rng.normal(0, 0.002, (26656 + 544, 265)).astype(np.float32)
        self.gam = LogisticGAM(n_splines=6).fit(rng.normal(size=(1500, 50)), rng.random(1500) > 0.5)

    def predict_probability(self, image: Dataset) -> float:
        with torch.no_grad():
            feature_maps = self.network(
                torch.stack(self.crop_regions(image.pixel_array)).as_tensor() - 128
            )
        features = torch.cat([feature_maps.flatten(1), feature_maps.mean((2, 3))], dim=1).numpy()
        return float(self.gam.predict_proba((features @ self.cca)[:, :50]).mean())


def build_report(scored_images: list[tuple[Dataset, float]]) -> Dataset:
    """Return a Comprehensive SR with the probability of each image."""
    groups = [
        hd.sr.PlanarROIMeasurementsAndQualitativeEvaluations(
            hd.sr.TrackingIdentifier(generate_uid(), "image"),
            referenced_region=hd.sr.ImageRegion(
                "POINT", np.array([[1.0, 1.0]]), hd.sr.SourceImageForRegion.from_source_image(image)
            ),
            measurements=[
                hd.sr.Measurement(codes.DCM.Probability, probability, codes.UCUM.NoUnits)
            ],
        )
        for image, probability in scored_images
    ]
    device = hd.sr.DeviceObserverIdentifyingAttributes(generate_uid())
    observer = hd.sr.ObserverContext(codes.DCM.Device, device)
    content = hd.sr.MeasurementReport(
        hd.sr.ObservationContext(observer_device_context=observer),
        codes.SCT.ImagingProcedure,
        groups,
    )
    images = [image for image, _ in scored_images]
    return hd.sr.ComprehensiveSR(images, content, generate_uid(), 1, generate_uid(), 1, "Stock")


def run_listener(port: int, pacs_port: int, quiet_seconds: float) -> None:
    """Score each received image, and report a study after `quiet_seconds` of inactivity."""
    model = BaselineModel()
    scored_images = defaultdict(list)
    timers = {}

    def send_report(study_uid: str) -> None:
        sender = AE()
        sender.add_requested_context(ComprehensiveSRStorage)
        association = sender.associate("127.0.0.1", pacs_port)
        association.send_c_store(build_report(scored_images.pop(study_uid)))
        association.release()

    def handle_store(event: Event) -> int:
        image = event.dataset
        image.file_meta, study_uid = event.file_meta, image.StudyInstanceUID
        if study_uid in timers:
            timers[study_uid].cancel()
        scored_images[study_uid].append((image, model.predict_probability(image)))
        timers[study_uid] = threading.Timer(quiet_seconds, send_report, [study_uid])
        timers[study_uid].start()
        return 0

    listener = AE()
    listener.add_supported_context(VLEndoscopicImageStorage, ALL_TRANSFER_SYNTAXES)
    listener.start_server(("127.0.0.1", port), evt_handlers=[(evt.EVT_C_STORE, handle_store)])


if __name__ == "__main__":
    run_listener(int(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3]))
