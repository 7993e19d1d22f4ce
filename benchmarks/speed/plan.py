"""`vlp plan`'s estimates beside real runs of two CPU ranks, under DDP and each ZeRO stage. Linux only.

    python -m benchmarks.speed.plan

Memory is a rank's peak beyond that of a run with a tiny model. Traffic is what crossed the loopback device in a step.
Times are estimated from the TFLOP/s of a one-process run, and from the speed of one large all-reduce.
"""

import argparse
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import torch

from benchmarks.speed.sides import HARDWARE, quietly, train_ours

BATCH, STEPS = 64, 6
KEYS = [
    "model={image: {width: 384, layers: 8, heads: 6}, text: {width: 256, layers: 4, heads: 4}}",
    "data={train: 'scenes:train:2000', workers: 0}",
    f"train={{batch_size: {BATCH}, micro_batch_size: 16, steps: {STEPS}, log_every: 1, precision: fp32}}",
]
TINY = "model={image: {width: 12, layers: 1}, text: {width: 8, layers: 1}, preprocess: {size: 32}}"
LAUNCHES = {"ddp": ["--multi_gpu"]} | {f"zero{n}": ["--use_deepspeed", f"--zero_stage={n}"] for n in (1, 2, 3)}
TWO = ["--num_processes=2", "--main_process_ip=127.0.0.1"]
ENVIRONMENT = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}


def sent():
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def watched_run(out, flags):
    """Its metrics, and the bytes that had been sent when each line of them appeared."""
    marks, metrics = {}, out / "metrics.jsonl"
    metrics.unlink(missing_ok=True)
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(train_ours, "clip-vit-b32", out, *KEYS, launch=[*TWO, *flags], **ENVIRONMENT)
        while not run.done():
            marks.setdefault(metrics.exists() and metrics.read_text().count("\n"), sent())
            time.sleep(0.005)
    return run.result(), marks


def all_reduce_rate():
    """Run on two ranks, where each sends the tensor's size."""
    torch.distributed.init_process_group("gloo")
    tensor, seconds = torch.zeros(10_000_000), []
    for _ in range(7):
        began = time.perf_counter()
        torch.distributed.all_reduce(tensor)
        seconds.append(time.perf_counter() - began)
    if torch.distributed.get_rank() == 0:
        print(tensor.nbytes / statistics.median(seconds) / 1e9)
    torch.distributed.destroy_process_group()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--work", type=Path, default="runs/speed")
    out = parser.parse_args().work / "plan"
    log = out.with_suffix(".log")
    alone = train_ours("clip-vit-b32", out, *KEYS, "train.batch_size=16", **ENVIRONMENT)
    tflops = statistics.median(line["tflops"] for line in alone[1:])
    launcher = ["-m", "accelerate.commands.launch", *TWO, "--multi_gpu", "-m", "benchmarks.speed.plan", "all-reduce"]
    network = float(quietly(launcher, log, **ENVIRONMENT))
    flags = "--gpus=2", f"--tflops={tflops}", f"--gb-per-s={network}", "--json"
    estimates = json.loads(quietly(["-m", "vlp", "plan", "clip-vit-b32", *KEYS, *flags], log))["estimates"]
    print(f"{HARDWARE}; {tflops:.3f} TFLOP/s, {network:.2f} GB/s. Each pair is the estimate, then what was measured.")
    for estimate in estimates:
        launch = LAUNCHES[estimate["launch"]]
        empty = train_ours("clip-vit-b32", out, *KEYS, TINY, launch=[*TWO, *launch], **ENVIRONMENT)
        lines, marks = watched_run(out, launch)
        memory = lines[-1]["peak_memory_gb"] - empty[-1]["peak_memory_gb"]
        traffic = (marks[STEPS - 2] - marks[1]) / (STEPS - 3) / 2e9
        seconds = statistics.median(BATCH / line["samples_per_s"] for line in lines[1:])
        print(
            f"{estimate['launch']:<6} memory {estimate['memory_gb']:.2f}, {memory:.2f} GB   traffic "
            f"{estimate['traffic_gb']:.3f}, {traffic:.3f} GB   step {estimate['step_seconds']:.2f}, {seconds:.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    all_reduce_rate() if sys.argv[1:] == ["all-reduce"] else main()
