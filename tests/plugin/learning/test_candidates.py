"""Training and comparing candidates on reviewed studies."""

import numpy as np
import pytest

from monai_bundle.frames.preprocessing import preprocess_file
from monai_bundle.training.config import TrainingConfig
from monai_bundle.training.data.discovery import read_labelled_images
from monai_bundle.training.data.labelled_image import LabelledImage
from monai_bundle.training.dataset_builder import build_dataset
from monai_bundle.training.estimators.model import fit_model
from plugin import registry
from plugin.core.errors import ApplicationError
from plugin.learning import candidates
from testkit.console import ConsoleClient
from testkit.dicom import build_study, get_frame_pixels
from testkit.harness import ServiceHarness, build_destination
from testkit.processes import ANY_FRAME


def test_held_out_patients_are_compared_on_and_never_trained_on(tmp_path, pacs, drawn, monkeypatch):
    training_images, train_bundle = [], candidates.training.train_bundle

    def record_and_train(images, *args, **kwargs):
        training_images.extend(images)
        return train_bundle(images, *args, **kwargs)

    monkeypatch.setattr(candidates.training, "train_bundle", record_and_train)
    with ServiceHarness(
        tmp_path, None, [build_destination(pacs)], listener={"quiet_seconds": 0.2}
    ).run() as harness:
        user = ConsoleClient(harness)
        with pytest.raises(ApplicationError, match="No study has a label"):
            harness.run_command("train", "--reviewed")
        # The last is a second study of the fifth. The other data has a patient n1 too.
        for index, patient in enumerate([*"ABCD", "N1", *"FGHIJ", "n1 "]):
            positive = index % 2 == 1
            frames = [get_frame_pixels(3 * index + offset, positive) for offset in range(3)]
            pacs.send_images(build_study(frames=frames, patient=patient), harness.port)
            user.open_study(index + 1).save(outcome="positive" if positive else "negative")
        stdout = harness.run_command("train", drawn, "--reviewed", "--no-evaluate", *ANY_FRAME)
        assert "Candidate 1" in stdout
        with harness.database.begin_read() as session:
            assert registry.get_active_hash(session) is None

    patients = {image.patient for image in training_images}
    assert patients == set("abcdfghi") | {
        image.patient for image in read_labelled_images(drawn)
    } - {"n1"}
    stdout = harness.run_command("model", "compare", "1")
    assert "Held out: 2 patients (1 positive) with 9 images" in stdout
    assert "was trained on" not in stdout


def test_fit_model_prefers_region_label_to_frame_label(drawn):
    """Every region is corrected to the opposite, so the model must learn the opposite."""
    images = []
    for image in read_labelled_images(drawn):
        (frame,) = preprocess_file(image.path)
        regions = tuple((*box, image.label == "normal") for box in frame.bounding_boxes[1:])
        images.append(LabelledImage(image.path, image.label, image.patient, regions=regions))
    config = TrainingConfig(sites="any", light="any")
    dataset = build_dataset(images, config)
    indices = np.arange(len(images))
    scores = fit_model(dataset, indices, config).compute_scores(indices).mean(1)
    assert np.nanmax(scores[dataset.is_positive]) < 0 < np.nanmin(scores[~dataset.is_positive])
