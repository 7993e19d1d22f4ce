"""The largest difference between the vectors of published encoders in a recipe and in their own libraries.

pip install sentence-transformers
python -m benchmarks.towers.encoders PHOTO
"""

import argparse

import timm
import torch
import transformers
from PIL import Image
from sentence_transformers import SentenceTransformer

from data_pipelines.streaming.batch import Tokens
from vlp.config.recipe import load_recipe
from vlp.train.setup import starting_module

PAIRS = {
    "facebook/dinov2-small": "sentence-transformers/all-MiniLM-L6-v2",
    "timm/resnet18.a1_in1k": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "google/siglip-base-patch16-224": "intfloat/e5-small-v2",
    "microsoft/resnet-50": "sentence-transformers/all-mpnet-base-v2",
    "google/vit-base-patch16-224": "google-t5/t5-small",
}
TEXTS = ["A dog runs through the grass.", "Zwei Männer spielen Fußball! ", "word " * 600]


def their_vector(name: str, photo: Image.Image) -> torch.Tensor:
    if name.startswith("timm/"):
        network = timm.create_model(f"hf-hub:{name}", pretrained=True, num_classes=0).eval()
        return network(timm.data.create_transform(**timm.data.resolve_model_data_config(network))(photo)[None])
    network = transformers.AutoModel.from_pretrained(name)
    pixels = transformers.AutoImageProcessor.from_pretrained(name)(photo, return_tensors="pt")
    output = getattr(network, "vision_model", network)(**pixels)
    return output.last_hidden_state[:, 0] if network.config.model_type == "vit" else output.pooler_output.flatten(1)


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo")
    photo = Image.open(parser.parse_args().photo).convert("RGB")
    for image, text in PAIRS.items():
        module = starting_module(load_recipe("lit", [f"model.image={image}", f"model.text={text}"])).eval()
        image_gap = module.image(module.preprocess(photo)[None]) - their_vector(image, photo)
        their_texts = SentenceTransformer(text, device="cpu").encode(TEXTS, convert_to_tensor=True)
        text_gap = module.text(Tokens.pack(module.tokenizer(TEXTS))) - their_texts
        print(f"{image} {image_gap.abs().max():.0e}  {text} {text_gap.abs().max():.0e}", flush=True)


if __name__ == "__main__":
    main()
