import pytest

from monai_bundle.core.errors import DataError
from monai_bundle.training.evaluation.subgroups import find_subgroups
from tests.monai_bundle.training.evaluation.builders import create_cohort, create_exam


def count_members(images, names):
    return {
        column: {category: len(indices) for category, indices in categories.items()}
        for column, categories in find_subgroups(images, names).items()
    }


def test_find_subgroups_selects_age_and_categories_by_default():
    assert count_members(create_cohort()[::4], None) == {
        "Sex": {"F": 30, "M": 30},
        "Age": {"up to 59": 30, "over 59": 30},
    }


def test_find_subgroups_merges_spellings_and_counts_blanks():
    values = ["Male", " male", "", "female"]
    images = [create_exam(value, "normal", Sex=value)[0] for value in values]
    assert count_members(images, ["sex "]) == {"Sex": {"female": 1, "Male": 2, "not given": 1}}


@pytest.mark.parametrize(
    ("name", "message"), [("Name", "it has 60 values"), ("Ward", "are: Sex, Age, Name")]
)
def test_find_subgroups_rejects_unusable_column(name, message):
    with pytest.raises(DataError, match=message):
        find_subgroups(create_cohort(), [name])
