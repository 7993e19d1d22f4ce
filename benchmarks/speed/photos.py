"""Shards of JPEG photos with web-length captions, as img2dataset leaves them."""

import io
import json
import random
import tarfile
from pathlib import Path

from PIL import Image

SHARDS = 32


def add_arguments(parser):
    parser.add_argument("--photos", type=Path, required=True, help="a folder of JPEG photos, which are repeated")
    parser.add_argument("--lengths", type=Path, required=True, help="JSON: CLIP token count to number of captions")
    parser.add_argument("--work", type=Path, default="runs/speed")


def photo_shards(options, side, samples):
    """The photos' shorter side is `side`. No two samples share a file or a caption."""
    folder = options.work / f"photos-{side}-{samples}"
    if folder.exists():
        return folder
    files = [_scaled(path, side) for path in sorted(options.photos.rglob("*.jpg"))]
    histogram, draw = json.loads(options.lengths.read_text()), random.Random(0)
    lengths = draw.choices([min(77, int(length)) for length in histogram], [*histogram.values()], k=samples)
    words = ["red", "old", "dog", "house", "with", "on", "the", "street", "photo", "summer", "black", "table"]
    (scratch := folder.with_suffix(".partial")).mkdir(parents=True, exist_ok=True)
    for shard in range(SHARDS):
        with tarfile.open(scratch / f"{shard:05}.tar", "w") as tar:
            for number in range(shard, samples, SHARDS):
                # Decoders ignore what follows a JPEG's end. Each word is one token.
                image = files[number % len(files)] + number.to_bytes(4)
                caption = " ".join(draw.choices(words, k=max(1, lengths[number] - 2))).encode()
                for extension, data in (("jpg", image), ("txt", caption)):
                    member = tarfile.TarInfo(f"{number:09}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    return scratch.rename(folder)


def _scaled(path, side):
    image, file = Image.open(path).convert("RGB"), io.BytesIO()
    size = [round(length * side / min(image.size)) for length in image.size]
    image.resize(size, Image.Resampling.LANCZOS).save(file, "JPEG", quality=95)
    return file.getvalue()
