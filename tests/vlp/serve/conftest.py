import shutil

import pytest
from playwright.sync_api import expect

from tests.support.browser import chromium
from tests.support.files import jpeg, write_files
from vlp.cli import main


@pytest.fixture(scope="session")
def index(tiny_run, tmp_path_factory):
    """The embeddings of six captioned photos, of which 5.jpg has since been deleted."""
    rows = "".join(f"{n}.jpg,<b>photo</b> {n}\n" for n in range(6))
    files = {"pairs.csv": f"image,caption\n{rows}", **{f"{n}.jpg": jpeg(n) for n in range(6)}}
    folder = write_files(tmp_path_factory.mktemp("photos"), files)
    path = tmp_path_factory.mktemp("index") / "photos.parquet"
    with pytest.raises(SystemExit, match="0"):
        main(["embed", str(tiny_run), str(folder / "pairs.csv"), str(path)])
    (folder / "5.jpg").unlink()
    return path


@pytest.fixture(scope="module")
def browser():
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium, which .ci/run installs")
    expect.set_options(timeout=30_000)
    with chromium() as browser:
        yield browser
