"""Plants wrong captions and near-duplicates among Flickr8k's photos, and sees what `vlp filter` finds.

    python -m benchmarks.curation FLICKR8K [copies] [tune] [find] [train] [scale] [--work FOLDER]

copies  compares the perceptual hash with SigLIP's embeddings at telling copies from other photos (validation photos)
tune    chooses --min-score (validation photos)
find    counts what the filters drop from 800 dirty samples (training photos); needs tune
train   trains `lit` on the dirty and on the filtered samples, and scores retrieval (test photos); needs find
scale   measures CPU time and peak memory on 800 and 8,000 samples, with the small model of train
"""

import argparse
import io
import json
import os
import random
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from PIL import Image

import vlp
from data_pipelines.curation.duplicates import copies_among, kept_copies
from data_pipelines.curation.perceptual_hash import hamming_distances, hash_image, joined

SIGLIP = "google/siglip-base-patch16-224"
LIT = [
    "model.image=facebook/dinov2-small",
    "model.preprocess.size=112",
    "model.text=sentence-transformers/all-MiniLM-L6-v2",
]
SAMPLES, TUNING_SAMPLES = 800, 300
SWAPPED, COPIED = 0.3, 0.1
# A small process in between, since a child's peak memory starts from its parent's.
TIMER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
usage = resource.getrusage(resource.RUSAGE_CHILDREN)
print(f"{usage.ru_utime + usage.ru_stime:.1f} CPU s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB")
"""


def photos(root, *splits):
    """Each photo's path and first caption, sorted by name, which keeps a photographer's series together."""
    text = root / "Flickr8k_text"
    captions = dict(line.split("\t") for line in (text / "Flickr8k.token.txt").read_text().splitlines() if line)
    names = [name for split in splits for name in (text / f"Flickr_8k.{split}Images.txt").read_text().split()]
    return [(root / "Flicker8k_Dataset" / name, captions[f"{name}#0"]) for name in sorted(names)]


def degraded(path, rng):
    """The photo at 30% to 100% of its size, as a JPEG or WebP file of quality 20 to 90."""
    image, scale, file = Image.open(path).convert("RGB"), rng.uniform(0.3, 1), io.BytesIO()
    resampling = Image.Resampling[rng.choice(["NEAREST", "BILINEAR", "BICUBIC", "LANCZOS"])]
    kind = rng.choice(["jpeg", "jpeg", "webp"])
    image.resize([round(side * scale) for side in image.size], resampling).save(file, kind, quality=rng.randint(20, 90))
    return file.getvalue(), kind


def plant(folder, pool, count):
    """Writes `count` samples, whose names start with clean, swapped or copy. A copy is of a clean one."""
    rng = random.Random(count)
    copied, swapped = round(COPIED * count), round(SWAPPED * count)
    chosen = rng.sample(pool, count - copied)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for number, (path, caption) in enumerate(chosen):
        name = f"{'swapped' if number < swapped else 'clean'}-{path.stem}"
        shutil.copy(path, folder / f"{name}.jpg")
        (folder / f"{name}.txt").write_text(chosen[(number + 1) % swapped][1] if number < swapped else caption)
    for path, caption in chosen[-copied:]:
        file, kind = degraded(path, rng)
        (folder / f"copy-{path.stem}.{kind}").write_bytes(file)
        (folder / f"copy-{path.stem}.txt").write_text(caption)
    return folder


def command(*words, cache=None):
    """Runs vlp. Returns its CPU seconds, workers included, and the peak resident GB of its largest process."""
    environment = os.environ | ({"VLP_CACHE": str(cache)} if cache else {})
    timed = [sys.executable, "-c", TIMER, sys.executable, "-m", "vlp", *map(str, words)]
    *printed, cost = subprocess.check_output(timed, env=environment, text=True).splitlines()
    print("\n".join(printed))
    return cost


def filtered(data, out, *flags, cache=None):
    """Returns what it cost, and the lines of skipped.jsonl by the kind of sample."""
    shutil.rmtree(out, ignore_errors=True)
    cost = command("filter", data, out, *flags, cache=cache)
    dropped = {"clean": [], "swapped": [], "copy": []}
    for line in map(json.loads, (out / "skipped.jsonl").read_text().splitlines()):
        dropped[line["where"].rpartition(": ")[2].partition("-")[0]].append(line)
    return cost, dropped


def copies(root, work):
    rng = random.Random(0)
    paths = [path for path, _ in photos(root, "dev")[:TUNING_SAMPLES]]
    files = [path.read_bytes() for path in paths] + [degraded(path, rng)[0] for path in paths]
    model = vlp.load(SIGLIP, precision="bf16")
    for name, describe, distances in (
        ("hash", lambda: joined(list(map(hash_image, files))), lambda a, b: hamming_distances(a, b[None])),
        ("SigLIP", lambda: model.embed_images(files).numpy(), lambda a, b: 1 - a @ b),
    ):
        start = time.process_time()
        originals, planted = np.split(describe(), 2)
        milliseconds = 1000 * (time.process_time() - start) / len(files)
        to_copy = np.array([distances(originals, copy)[n] for n, copy in enumerate(planted)])
        to_other = min(np.delete(distances(originals, photo), n).min() for n, photo in enumerate(originals))
        print(
            f"{name}: {milliseconds:.1f} ms an image. A copy is up to {to_copy.max():.3g} away, and another photo at "
            f"least {to_other:.3g}. {(to_copy < to_other).mean():.1%} of the copies are closer than that."
        )
    paths = [path for path, _ in photos(root, "train", "test")]
    hashed = joined([hash_image(path.read_bytes()) for path in paths])
    kept = kept_copies(hashed, np.zeros(len(paths), np.int64))
    pairs = [(paths[n].name, paths[original].name) for n, original in enumerate(kept) if n != original]
    print(f"Taken for copies among the {len(paths):,} training and test photos: {pairs}")
    matches = copies_among(joined([hash_image(degraded(path, rng)[0]) for path in paths[::7]]), hashed)
    found = (kept[matches] == kept[::7]) & (matches >= 0)
    print(f"Of {len(matches):,} copies of them, {found.sum():,} match their own photo.")


def tune(root, work):
    data = plant(work / "tuning", photos(root, "dev"), TUNING_SAMPLES)
    flags = "--model", SIGLIP, "--precision", "bf16", "--keep-top", 1 / TUNING_SAMPLES
    _, dropped = filtered(data, work / "tuned", *flags)  # For the scores in skipped.jsonl.
    clean, swapped = (np.array([float(line["detail"]) for line in dropped[kind]]) for kind in ("clean", "swapped"))
    cuts = np.unique(np.r_[clean, swapped])
    # Each error as a fraction of what the target allows: 5% of the clean samples, and 10% of the swapped.
    cut = min(cuts, key=lambda cut: max((clean < cut).mean() / 0.05, (swapped >= cut).mean() / 0.1))
    print(f"--min-score {cut}: drops {(swapped < cut).mean():.1%} of swapped, {(clean < cut).mean():.1%} of clean.")
    (work / "cut.txt").write_text(str(cut))


def find(root, work):
    data = plant(work / "dirty", photos(root, "train"), SAMPLES)
    scoring = "--model", SIGLIP, "--precision", "bf16"
    for out, flags in {
        "clean": [*scoring, "--min-score", (work / "cut.txt").read_text(), "--near-duplicates"],
        "top": [*scoring, "--keep-top", 1 - SWAPPED, "--near-duplicates"],
        "distinct": ["--near-duplicates"],
    }.items():
        cost, dropped = filtered(data, work / out, *flags)
        totals = {kind: len(list(data.glob(f"{kind}-*.txt"))) for kind in dropped}
        counts = (f"{len(dropped[kind])} of {total} {kind}" for kind, total in totals.items())
        print(f"{flags}: dropped {', '.join(counts)}. {cost}")
        rates = {kind: len(dropped[kind]) / total for kind, total in totals.items()}
        if out == "clean" and (min(rates["swapped"], rates["copy"]) < 0.9 or rates["clean"] >= 0.05):
            sys.exit("Missed the target: 90% of the swapped and of the copies, and under 5% of the clean.")


def train(root, work):
    """Both runs take the same number of steps."""
    test = work / "test.tsv"
    test.write_text("image\tcaption\n" + "".join(f"{path.resolve()}\t{text}\n" for path, text in photos(root, "test")))
    recalls = {}
    for data in ("dirty", "clean"):
        shutil.rmtree(run := work / f"lit-{data}", ignore_errors=True)
        steps = "train.steps=200", "train.batch_size=128"
        command("train", "lit", *LIT, *steps, f"data.train={work / data}", f"out={run}")
        result = vlp.evaluate(vlp.load(run, precision="bf16"), "retrieval", str(test))
        print(data, result.metrics)
        recalls[data] = result.metrics["text_to_image_r1"]
    if recalls["clean"] <= recalls["dirty"]:
        sys.exit("Missed the target: training on the filtered samples is no better.")


def scale(root, work):
    scoring = "--model", work / "lit-clean", "--precision", "bf16", "--near-duplicates", "--keep-top"
    for count in (SAMPLES, 10 * SAMPLES):
        data = plant(work / f"dirty-{count}", photos(root, "train", "dev", "test"), count)
        for label, flags, is_cold in (
            ("no model", ["--near-duplicates"], True),
            ("with scores", [*scoring, 0.7], True),
            ("another threshold", [*scoring, 0.3], False),
        ):
            if is_cold:
                shutil.rmtree(work / "cache", ignore_errors=True)
            cost, dropped = filtered(data, work / "timed", *flags, cache=work / "cache")
            print(f"{count:,} samples, {label}: {cost}; dropped", {kind: len(n) for kind, n in dropped.items()})


def main():
    parts = {part.__name__: part for part in (copies, tune, find, train, scale)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("flickr8k", type=Path, help="The folder with Flicker8k_Dataset and Flickr8k_text.")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--work", type=Path, default="runs/curation")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"{', '.join(unknown)}: choose from {', '.join(parts)}.")
    sys.stdout.reconfigure(line_buffering=True)
    for name in options.parts:
        parts[name](options.flickr8k, options.work)


if __name__ == "__main__":
    main()
