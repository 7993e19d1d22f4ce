"""Retrieval on Flickr8k's 1,000 test photos: `lit`, SigLIP as published and fine-tuned, and `lit` asked in German.

    python -m benchmarks.flickr8k.retrieval FLICKR8K [lit siglip fine-tuned german]

The German queries are model-made: t5-small's translations of each test photo's first caption.
"""

import argparse
from pathlib import Path

import torch
import transformers

import vlp
from benchmarks.flickr8k.splits import as_csv, captions_of
from benchmarks.speed import figures
from data_pipelines.images.input_batches import chunks

SIGLIP, TRANSLATOR = "google/siglip-base-patch16-224", "google-t5/t5-small"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
PARTS = ("lit", "siglip", "fine-tuned", "german")
FINE_TUNING_PHOTOS = 1024


def lit(train, out, **keys):
    return vlp.fit("lit", {"data.train": train, "model.preprocess.size": 112, "out": out, **keys}).folder


def score(name, model, data):
    metrics = vlp.evaluate(vlp.load(model, precision="bf16"), "retrieval", data).metrics
    figures.record(name, {metric: round(value, 4) for metric, value in metrics.items()})


@torch.no_grad()
def in_german(texts):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TRANSLATOR)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(TRANSLATOR)
    translations = {}
    for chunk in chunks(sorted(set(texts), key=lambda text: (len(text), text)), 100):
        prompts = [f"translate English to German: {text}" for text in chunk]
        ids = model.generate(**tokenizer(prompts, padding=True, return_tensors="pt"), max_new_tokens=48)
        translations |= zip(chunk, tokenizer.batch_decode(ids, skip_special_tokens=True), strict=True)
    return translations


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path)
    parser.add_argument("parts", nargs="*", help=f"of {PARTS}; by default all")
    parser.add_argument("--work", type=Path, default="runs/flickr8k")
    options = parser.parse_args()
    source, work, parts = options.source, options.work, options.parts or PARTS
    train, test = (as_csv(work / f"{split}.csv", captions_of(source, split)) for split in ("train", "test"))
    if "lit" in parts:
        score("lit", lit(train, work / "lit"), test)
    if "siglip" in parts:
        score("SigLIP", SIGLIP, test)
    if "fine-tuned" in parts:
        few = as_csv(work / "few.csv", captions_of(source, "train", FINE_TUNING_PHOTOS))
        keys = {"init": SIGLIP, "data.train": few, "data.held_out": 0, "result.keep": "last", "out": work / "siglip"}
        score("SigLIP, fine-tuned", vlp.fit("finetune", keys).folder, test)
    if "german" in parts:
        english = {photo: texts[:1] for photo, texts in captions_of(source, "test").items()}
        translations = in_german([texts[0] for texts in english.values()])
        german = {photo: [translations[texts[0]]] for photo, texts in english.items()}
        model = lit(train, work / "multilingual", **{"model.text": MULTILINGUAL})
        for language, queries in (("English", english), ("German", german)):
            score(f"multilingual lit, in {language}", model, as_csv(work / f"{language}.csv", queries))


if __name__ == "__main__":
    main()
