from monai_bundle.training.evaluation.confounders import FrameProvenance, find_confounders


def create_frames(get_size, get_device=lambda patient: ""):
    """Return 5 frames for each of 60 patients, of whom the even-numbered ones are positive."""
    return [
        FrameProvenance(patient, patient % 2 == 0, get_size(patient), get_device(patient))
        for patient in range(60)
        for _ in range(5)
    ]


def test_find_confounders_reports_predictive_frame_size():
    frames = create_frames(lambda patient: (827, 714) if patient % 4 == 0 else (640, 480))
    assert "827x714" in " ".join(find_confounders(frames))


def test_find_confounders_reports_predictive_device():
    frames = create_frames(lambda patient: (640, 480), lambda patient: "ab"[patient % 2])
    assert "device b" in " ".join(find_confounders(frames))


def test_find_confounders_reports_predictive_pixel_count():
    frames = create_frames(lambda patient: (600 + patient + 200 * (patient % 2), 480))
    assert "pixel count" in find_confounders(frames)[0]


def test_find_confounders_ignores_independent_size_and_device():
    frames = create_frames(
        lambda patient: (640 + patient % 7, 480), lambda patient: "abc"[patient % 3]
    )
    assert find_confounders(frames) == []
