import pytest

from tests.support.sam import save_tiny_sam


@pytest.fixture(scope="session")
def sam(tmp_path_factory):
    return save_tiny_sam(tmp_path_factory.mktemp("models") / "tiny-sam")
