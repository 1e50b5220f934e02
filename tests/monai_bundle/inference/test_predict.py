import numpy as np
import pytest
from PIL import Image

from monai_bundle.core.errors import DataError
from testkit import dicom, requirements
from tests.monai_bundle.helpers import run_predict


def test_predict_reports_each_file_and_saves_heat_maps(bundle, tmp_path):
    for name, is_positive in (("a", True), ("b", False)):
        (tmp_path / "in" / name).mkdir(parents=True)
        dicom.save_dataset(
            dicom.build_study(1, positive=is_positive)[0], tmp_path / "in" / name / "IM1"
        )
    (tmp_path / "in/empty.png").write_bytes(b"")
    results = run_predict(bundle, tmp_path / "in", "--heat-maps", tmp_path / "maps")

    positive, _, unreadable = results
    assert list(positive) == [
        "path",
        "frame",
        "outcome",
        "probability",
        "reason",
        "regions",
        "site",
        "light",
    ]
    assert [result["outcome"] for result in results] == ["positive", "negative", "not_assessable"]
    assert (len(positive["regions"]), unreadable["probability"], unreadable["regions"]) == (
        20,
        None,
        [],
    )
    positive_map, negative_map = (
        np.asarray(Image.open(tmp_path / "maps" / name / "IM1.frame-1.png")) for name in "ab"
    )
    assert positive_map[..., 1].mean() > dicom.get_frame_pixels()[..., 1].mean() + 5
    assert negative_map[..., 2].mean() > dicom.get_frame_pixels(0, False)[..., 2].mean() + 5


def test_predict_rejects_missing_path(bundle, tmp_path):
    with pytest.raises(DataError, match="does not exist"):
        run_predict(bundle, tmp_path / "missing")


def test_predict_studies_groups_by_uid_or_else_directory(bundle, drawn, tmp_path):
    positive, negative = (dicom.build_study(3, positive=value) for value in (True, False))
    for index, image in enumerate([*positive, *negative, positive[0]]):
        dicom.save_dataset(image, tmp_path / f"{index}.dcm")
    results = run_predict(bundle, tmp_path, drawn / "normal/n0", "--studies")
    assert {result["study"]: (result["outcome"], result["frames"]) for result in results} == {
        positive[0].StudyInstanceUID: ("positive", 3),
        negative[0].StudyInstanceUID: ("negative", 3),
        str(drawn / "normal/n0"): ("negative", 3),
    }


def test_predict_studies_gives_no_result_for_colonoscopy(lag_bundle):
    paths = sorted(requirements.require_data("endoatlas/colon-polyp").iterdir())[:10]
    (result,) = run_predict(lag_bundle, *paths, "--studies")
    assert (result["outcome"], result["assessed"]) == ("not_assessable", 0)
    assert result["out_of_scope"] >= 8
