"""Trains a tiny Grounding DINO, and scores it on unseen scenes: with their own phrases, and with those of others.

python -m benchmarks.grounding.grounding_dino [OUT]
"""

import sys
import tempfile
import time
from pathlib import Path
from random import Random

import vlp
from benchmarks.grounding.demo import accuracy
from data_pipelines.synthetic.splits import SPLITS, scene
from grounding.prompts import caption_prompts


def main():
    with tempfile.TemporaryDirectory() as scratch:
        began, out = time.process_time(), sys.argv[1] if sys.argv[1:] else scratch
        model = vlp.fit(Path(__file__).with_name("grounding-dino.yaml"), {"out": out}).model
        seconds = time.process_time() - began
    samples = [scene("refs-test", number) for number in range(SPLITS["refs-test"].size)]
    asked = [(one, text, boxes) for one in samples for (text, _), (boxes,) in caption_prompts(one)]
    cases = [(one, text, boxes[0]) for one, text, boxes in asked if len(boxes) == 1]
    others = Random(0).sample([text for _, text, _ in cases], len(cases))
    own = accuracy(model, cases)
    shuffled = accuracy(model, [(one, other, box) for (one, _, box), other in zip(cases, others, strict=True)])
    print(f"RESULT {seconds:.0f} CPU seconds; acc50 {own:.3f} of {len(cases)}, {shuffled:.3f} shuffled")
    sys.exit(0 if own >= 0.7 and shuffled < 0.45 else "Target missed")


if __name__ == "__main__":
    main()
