"""Images a second on one core, from shards to 224-pixel batches with their tokens: our loader beside open_clip's.

    python -m benchmarks.speed.loader --photos FOLDER --lengths FILE

Both crop 90 to 100% at random and resize bicubically. They take turns, so that a busy machine slows both alike.
"""

import argparse
import statistics
import sys
import time

import open_clip
import torch
from open_clip.model_traits import CLIP_TRAITS

from benchmarks.speed import photos
from benchmarks.speed.sides import HARDWARE, peer_path, shard_list
from vlp.train import setup
from vlp.train.recipe import load_recipe

TARGET, BATCH, ROUNDS, SAMPLES = 3, 256, 11, 4096


def our_batches(shards):
    small = "model.image.layers=1", "model.text.layers=1"
    recipe = load_recipe(
        "clip-vit-b32", [*small, f"data.train={shards}", f"train.batch_size={BATCH}", "data.workers=0"]
    )
    loader = setup.build_loader(recipe, setup.open_stream(recipe), setup.starting_method(recipe), torch.device("cpu"))
    return loader.steps(1, 10 * ROUNDS)


def peer_batches(shards):
    from open_clip_train.data import get_wds_dataset
    from open_clip_train.params import parse_args

    samples = 10 * ROUNDS * BATCH
    flags = "--train-data", shard_list(shards, samples), f"--train-num-samples={samples}", f"--batch-size={BATCH}"
    arguments = parse_args([*flags, "--workers=0"])
    arguments.world_size, arguments.rank, arguments.distributed = 1, 0, False
    transform, tokenizer = open_clip.image_transform(224, is_train=True), open_clip.get_tokenizer("ViT-B-32")
    return iter(get_wds_dataset(arguments, transform, True, tokenizer=tokenizer, model_traits=CLIP_TRAITS).dataloader)


def rate(batches, count):
    began = time.perf_counter()
    for _ in range(count):
        next(batches)
    return count * BATCH / (time.perf_counter() - began)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    photos.add_arguments(parser)
    options, ratios = parser.parse_args(), []
    sys.path.insert(0, str(peer_path(options.work)))
    torch.set_num_threads(1)
    print(HARDWARE)
    for side in (256, 512):
        shards = photos.photo_shards(options, side, SAMPLES)
        ours, theirs = our_batches(shards), peer_batches(shards)
        rounds = [(rate(ours, 3), rate(theirs, 1)) for _ in range(1 + ROUNDS)][1:]
        mine, peer = map(statistics.median, zip(*rounds, strict=True))
        ratios.append(mine / peer)
        print(f"{side} px: vlp {mine:.0f}, open_clip {peer:.0f} images a second: {mine / peer:.2f} times")
    sys.exit("Target missed." if min(ratios) < TARGET else 0)


if __name__ == "__main__":
    main()
