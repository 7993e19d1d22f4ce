"""ViT-B/32 from shards of 256-pixel JPEGs to new weights: our trainer under `accelerate launch`, beside open_clip's.

    python -m benchmarks.speed.from_shards --photos FOLDER --lengths FILE

Both train in bf16 with fused AdamW. open_clip gets the best of eager and compiled, and of several counts of workers.
Its ViT-B-32 cannot take variable-length text. On a GPU, ZeRO-2 is timed too.
"""

import argparse
import statistics
import sys
from itertools import pairwise

from benchmarks.speed import photos
from benchmarks.speed.sides import GPU, HARDWARE, train_ours, train_peer
from data_pipelines.workers import own_cores

# Loaders fill their queues during the untimed steps. The timed ones must be many enough to empty them again.
BATCH, UNTIMED, TIMED = (1024, 20, 150) if GPU else (64, 2, 6)
TARGET, MOST_WAITING, ZERO_SHARE = 2 if GPU else 1.3, 0.05, 0.9


def ours(shards, out, *flags):
    """Samples a second, and the share of the time that went to waiting for data."""
    keys = (
        f"data.train={shards}",
        f"train={{steps: {UNTIMED + TIMED}, batch_size: {BATCH}, log_every: 1, precision: bf16}}",
    )
    lines = train_ours("clip-vit-b32", out, *keys, launch=["--num_processes=1", *flags])[UNTIMED:]
    seconds = [BATCH / line["samples_per_s"] for line in lines]
    waiting = sum(line["data_share"] * own for line, own in zip(lines, seconds, strict=True)) / sum(seconds)
    print(
        f"{out.name}: {rate(seconds):,.2f} samples a second, {waiting:.1%} waiting, MFU {lines[-1]['mfu']:.0%}",
        flush=True,
    )
    return rate(seconds), waiting


def peer(shards, out, *flags):
    ends = train_peer("ViT-B-32", shards, out, UNTIMED + TIMED, BATCH, "--precision=amp_bf16", "--warmup=2", *flags)
    found = rate([end - start for start, end in pairwise(ends[UNTIMED - 1 : UNTIMED + TIMED])])
    print(f"open_clip {' '.join(flags)}: {found:,.2f} samples a second", flush=True)
    return found


def rate(seconds):
    """A GPU's waits for data come in bursts, which a median would hide. A shared CPU's bursts are noise."""
    return BATCH / (statistics.mean(seconds) if GPU else statistics.median(seconds))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    photos.add_arguments(parser)
    options = parser.parse_args()
    print(f"{HARDWARE}, {own_cores()} cores, batch {BATCH}")
    shards, work = photos.photo_shards(options, 256, 32_768 if GPU else 4096), options.work
    mine, waiting = ours(shards, work / "vlp")
    counts = (own_cores() - 1, own_cores() + 8) if GPU else (0, 1)
    eager = {count: peer(shards, work / "peer", f"--workers={count}") for count in counts}
    theirs = max(
        *eager.values(), peer(shards, work / "peer", f"--workers={max(eager, key=eager.get)}", "--torchcompile")
    )
    print(f"{mine / theirs:.2f} times open_clip's best (target {TARGET})")
    met = mine / theirs >= TARGET
    if GPU:
        sharded = ours(shards, work / "vlp-zero2", "--use_deepspeed", "--zero_stage=2")[0]
        print(f"ZeRO-2 runs at {sharded / mine:.0%} of that (target {ZERO_SHARE:.0%})")
        met = met and waiting < MOST_WAITING and sharded / mine >= ZERO_SHARE
    sys.exit(0 if met else "Target missed.")


if __name__ == "__main__":
    main()
