import pytest

from plugin.demo.drawing import draw_data_set


@pytest.fixture(scope="session")
def large_data_directory(tmp_path_factory):
    """Drawn frames of enough patients for validation."""
    # One frame more than a study needs, because the filter rejects 2% of valid frames by design.
    return draw_data_set(tmp_path_factory.mktemp("large"), patients=23, frames=4, first_seed=100)
