"""`lit` on 2,000 Flickr8k photos from an empty cache, beside one embedding pass, and beside the same run uncached.

    python -m benchmarks.flickr8k.frozen_cache FLICKR8K

The embedding pass is `vlp eval ... retrieval` on the same photos and captions, which runs each encoder once on each.
Both are whole commands, start-up included.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import vlp
from benchmarks.flickr8k.splits import as_csv, captions_of
from benchmarks.speed import figures
from vlp.config.run_folder import RunFolder
from vlp.hub.folder import read_provenance

SIZE = "model.preprocess.size"


def timed(name, *words):
    def cpu_seconds():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    start, cpu = time.perf_counter(), cpu_seconds()
    subprocess.run([sys.executable, "-m", "vlp", *map(str, words)], check=True)
    seconds = time.perf_counter() - start
    figures.record(f"{name}, seconds and CPU seconds", [round(seconds, 1), round(cpu_seconds() - cpu, 1)])
    return seconds


def speed(source, work):
    train, test = captions_of(source, "train", 2000), captions_of(source, "test", 100)
    data = f"data.train={as_csv(work / 'train.csv', train)}"
    evaluation = f"eval.test={{task: retrieval, data: '{as_csv(work / 'test.csv', test)}'}}"
    job = timed("the job", "train", "lit", data, f"{SIZE}=112", "train.precision=bf16", evaluation, f"out={work}/lit")
    both = as_csv(work / "both.csv", train | test)
    one_pass = timed("one embedding pass", "eval", work / "lit", "retrieval", both, "--precision", "bf16")
    scores = read_provenance(RunFolder(work / "lit").model)["scores"]["test"]
    figures.record("text to image R@1 on 100 test photos", scores["text_to_image_r1"], at_least=0.45)
    figures.record("the job's time over the pass's", job / one_pass, at_most=1.3)


def agreement(source, work):
    keys = {"data.train": as_csv(work / "few.csv", captions_of(source, "train", 128)), SIZE: 112}
    keys["train"] = {"epochs": 4, "batch_size": 32, "log_every": 1, "precision": "fp32"}
    runs = [vlp.fit("lit", keys | {"train.cache_frozen": on, "out": work / str(on)}) for on in (True, False)]
    gaps = [abs(cached["loss"] - plain["loss"]) for cached, plain in zip(*(run.metrics for run in runs), strict=True)]
    figures.record(f"largest difference of the loss over {len(gaps)} steps", max(gaps), at_most=1e-4)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("--only", choices=["speed", "agreement"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work:
        os.environ["VLP_CACHE"] = f"{work}/cache"
        for part in (speed, agreement):
            if options.only in (None, part.__name__):
                part(options.source, Path(work))
    figures.exit_if_missed()


if __name__ == "__main__":
    main()
