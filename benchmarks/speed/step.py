"""One training step (forward, backward, clipping, AdamW; inputs on the device), ours beside open_clip's.

    python -m benchmarks.speed.step --lengths alt-text-lengths.json [--model ViT-B-32] [--batch 1024]

Both sides get the same weights, images, captions and precision, each in a process of its own. `--lengths` is a JSON
object from CLIP token count to number of captions. On a GPU the peer is compiled; it gets the fused optimiser too.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from pathlib import Path

import open_clip
import torch

from data_pipelines.batch import Batch, Tokens
from vlp.hub import open_clip_layout, weight_table
from vlp.train import launch, setup
from vlp.train.gradient_cache import accumulate_gradient
from vlp.train.recipe import load_recipe

RECIPES = {"ViT-B-32": "clip-vit-b32", "ViT-B-16": "clip-vit-b16", "ViT-L-14": "clip-vit-l14"}
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
BATCHES = {"ViT-B-32": 1024, "ViT-B-16": 512, "ViT-L-14": 128} if GPU else dict.fromkeys(RECIPES, 64)
LEAST_SPEED = {"ViT-B-32": 1.8, "ViT-B-16": 1.3, "ViT-L-14": 1.3} if GPU else {"ViT-B-32": 1.2}
MOST_MEMORY = {"ViT-B-32": 0.65} if GPU else {}


def captions(lengths_file, batch_size, batches):
    """Token ids for each batch. Every batch has its own lengths, as in training."""
    histogram = json.loads(Path(lengths_file).read_text())
    lengths, weights = [min(77, int(length)) for length in histogram], torch.tensor([*histogram.values()]).float()
    torch.manual_seed(1)
    return [
        [
            [49406, *torch.randint(1, 49406, (lengths[n] - 2,)).tolist(), 49407]
            for n in weights.multinomial(batch_size, True)
        ]
        for _ in range(batches)
    ]


def our_step(name, peer, images, texts):
    recipe = load_recipe(RECIPES[name])
    method = setup.starting_method(recipe)
    method.load_state_dict(weight_table.to_ours(open_clip_layout.weight_table(recipe.model), peer.state_dict()))
    engine = setup.build_engine(recipe, method, launch.start("auto"), passes=1)
    identities = torch.arange(len(images)).repeat(2, 1).T
    batches = [Batch([], images, Tokens.pack(text), identities, []).map(lambda x: x.to(DEVICE)) for text in texts]

    def step(number):
        loss = accumulate_gradient(engine, [batches[number]], seed=number)["loss"]
        engine.step()
        return loss

    return step


def peer_step(name, peer, images, texts):
    task = open_clip.CLIPTask(peer.to(DEVICE), device=DEVICE, verbose=False).train()
    if GPU:
        task.compile(target="task")
    optimiser = torch.optim.AdamW(peer.parameters(), 5e-4, (0.9, 0.98), 1e-6, 0.2, fused=True)
    mean, std = (torch.tensor(x, device=DEVICE) for x in (open_clip.OPENAI_DATASET_MEAN, open_clip.OPENAI_DATASET_STD))
    pixels = ((images.to(DEVICE) / 255 - mean) / std).permute(0, 3, 1, 2).contiguous()
    padded = [torch.tensor([row + [0] * (77 - len(row)) for row in text], device=DEVICE) for text in texts]

    def step(number):
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=GPU):
            loss = task({"image": pixels, "text": padded[number]})[0]["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
        optimiser.step()
        optimiser.zero_grad()
        return loss.detach()

    return step


def measure(options):
    warm_up, rounds, steps_in_round = (5, 5, 10) if GPU else (1, 5, 1)
    torch.manual_seed(0)
    peer = open_clip.create_model(options.model, output_dict=True)
    images = torch.randint(256, (options.batch, 224, 224, 3), dtype=torch.uint8)
    texts = captions(options.lengths, options.batch, warm_up + rounds * steps_in_round)
    step = (our_step if options.side == "vlp" else peer_step)(options.model, peer, images, texts)
    numbers, began = iter(range(len(texts))), time.perf_counter()
    losses = [float(step(next(numbers))) for _ in range(warm_up)]
    warm_up_seconds, rates = time.perf_counter() - began, []
    if GPU:
        torch.cuda.reset_peak_memory_stats()
    for _ in range(rounds):
        began = time.perf_counter()
        float([step(next(numbers)) for _ in range(steps_in_round)][-1])
        if GPU:
            torch.cuda.synchronize()
        rates.append(steps_in_round * options.batch / (time.perf_counter() - began))
    return {
        "samples_per_s": statistics.median(rates),
        "range": [round(min(rates), 1), round(max(rates), 1)],
        "peak_gib": torch.cuda.max_memory_allocated() / 2**30 if GPU else None,
        "first_loss": losses[0],
        "warm_up_s": round(warm_up_seconds),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lengths", required=True)
    parser.add_argument("--model", choices=RECIPES, default="ViT-B-32")
    parser.add_argument("--batch", type=int)
    parser.add_argument("--side", choices=("vlp", "open_clip"), help="measure one side only")
    options = parser.parse_args()
    options.batch = options.batch or BATCHES[options.model]
    if options.side:
        print(json.dumps(measure(options)))
        return
    hardware = torch.cuda.get_device_name() if GPU else f"{torch.get_num_threads()} CPU threads"
    print(f"{options.model}, batch {options.batch}, {'bf16' if GPU else 'fp32'}, {hardware}, torch {torch.__version__}")
    results = {}
    for side in ("vlp", "open_clip"):
        run = subprocess.run(
            [sys.executable, "-m", __spec__.name, *sys.argv[1:], "--side", side], stdout=subprocess.PIPE, check=True
        )
        results[side] = json.loads(run.stdout.splitlines()[-1])
        print(f"{side:<10}{results[side]}", flush=True)
    ours, theirs = results.values()
    speed, memory = ours["samples_per_s"] / theirs["samples_per_s"], GPU and ours["peak_gib"] / theirs["peak_gib"]
    print(f"speed {speed:.2f} times" + (f", memory {memory:.0%}" if GPU else ""))
    if abs(ours["first_loss"] - theirs["first_loss"]) > 0.01:
        sys.exit("The two sides computed different losses.")
    if speed < LEAST_SPEED.get(options.model, 0) or memory > MOST_MEMORY.get(options.model, 1e9):
        sys.exit("Target missed.")


if __name__ == "__main__":
    main()
