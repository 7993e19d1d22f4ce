"""Every GPU target, in one command. It has never run on a GPU.

python -m benchmarks.speed.gpu --photos FOLDER --lengths FILE
"""

import argparse
import subprocess
import sys

from benchmarks.speed import photos
from benchmarks.speed.sides import GPU


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    photos.add_arguments(parser)
    options = parser.parse_args()
    if not GPU:
        sys.exit("This needs a GPU. Each of its parts also runs on a CPU by itself.")
    lengths, work = f"--lengths={options.lengths}", f"--work={options.work}"
    parts = [
        *(["step", lengths, f"--model={model}"] for model in ("ViT-B-32", "ViT-B-16", "ViT-L-14")),
        ["from_shards", lengths, work, f"--photos={options.photos}"],
        ["demos", work],
    ]
    failed = [
        " ".join([part, *flags])
        for part, *flags in parts
        if subprocess.run([sys.executable, "-m", f"benchmarks.speed.{part}", *flags]).returncode
    ]
    sys.exit("\n".join(["Missed or failed:", *failed]) if failed else 0)


if __name__ == "__main__":
    main()
