"""A small captioner over a frozen DINOv2 on Flickr8k: its CIDEr, and that with the images shuffled.

    python -m benchmarks.flickr8k.captioner FLICKR8K [--split dev] [KEY=VALUE ...]

It trains on the 6,000 training photos. Try other recipe keys with `--split dev`, and leave the test photos for last.
"""

import argparse
import re
import time
from collections import Counter
from pathlib import Path

import transformers
import yaml

import vlp
from benchmarks.flickr8k.splits import as_csv, captions_of
from benchmarks.speed import figures

RECIPE = Path(__file__).with_suffix(".yaml")
MIN_WORD_COUNT = 5
BEAMS = 3


def write_tokenizer(folder, captions):
    """Whole words, as in Karpathy and Fei-Fei (2015). BERT's 30,522 tokens would take most of a step's time."""
    counts = Counter(word for text in captions for word in re.findall(r"\w+|[^\w\s]", text.lower()))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    words += sorted(word for word, count in counts.items() if count >= MIN_WORD_COUNT)
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained(folder)
    return str(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("keys", nargs="*", metavar="KEY=VALUE")
    parser.add_argument("--split", choices=("dev", "test"), default="test")
    parser.add_argument("--work", type=Path, default="runs/flickr8k")
    options = parser.parse_intermixed_args()
    work, photos = options.work, captions_of(options.source, "train")
    keys = {
        "data.train": as_csv(work / "train.csv", photos),
        "model.tokenizer.name": write_tokenizer(work / "words", (text for texts in photos.values() for text in texts)),
        "out": work / "captioner",
        **{key: yaml.safe_load(value) for key, value in (pair.split("=", 1) for pair in options.keys)},
    }
    start = time.process_time()
    model = vlp.load(vlp.fit(RECIPE, keys).folder, precision="bf16")
    figures.record("CPU seconds of training", round(time.process_time() - start))
    data = as_csv(work / f"{options.split}.csv", captions_of(options.source, options.split))
    ciders = []
    for name, shuffled in (("own images", False), ("shuffled images", True)):
        metrics = vlp.evaluate(model, "captioning", data, beams=BEAMS, shuffle_images=shuffled).metrics
        figures.record(f"{options.split}, {name}", {metric: round(value, 4) for metric, value in metrics.items()})
        ciders.append(metrics["cider"])
    figures.record("CIDEr over that with shuffled images", round(ciders[0] / ciders[1], 1), at_least=3)
    figures.exit_if_missed()


if __name__ == "__main__":
    main()
