import json

import torch

from data_pipelines.collection import open_collection
from data_pipelines.images import decode
from data_pipelines.preprocess import Preprocess
from data_pipelines.sample import stored_runs
from data_pipelines.survey import survey
from tests.support.files import jpeg, write_files


def test_a_pair_whose_second_image_is_damaged_leaves_no_pixels_for_the_next(tmp_path):
    rows = [{"identifier": f"dev-1-{pair}-0", "sentence": "Two dogs.", "label": "True"} for pair in (0, 1)]
    images = {"0-img0": jpeg(0), "0-img1": jpeg(1)[:-100], "1-img0": jpeg(2), "1-img1": jpeg(3)}
    files = {f"dev-1-{name}.png": data for name, data in images.items()}
    root = write_files(tmp_path, {**files, "dev.json": "\n".join(map(json.dumps, rows))})
    collection, preprocess = open_collection(str(root / "dev.json")), Preprocess(size=16)
    (run,) = survey(collection, list(stored_runs(collection)), None, 0, preprocess)
    assert ([bad.cause for bad in run.bad], len(run.seen)) == (["unreadable image"], 1)
    assert torch.equal(run.pixels, preprocess(decode(jpeg(2)))[None])
