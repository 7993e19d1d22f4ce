"""Small Grounding DINOs: overrides for a fresh one, and random ones in transformers' layout."""

import json

import torch

from data_pipelines.synthetic.questions import WORDS

SWIN = {"model_type": "swin", "embed_dim": 6, "depths": [1, 2], "num_heads": [1, 3], "window_size": 3}
BERT = {"model_type": "bert", "hidden_size": 10, "num_hidden_layers": 1, "num_attention_heads": 2}
BERT |= {"intermediate_size": 11, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
MODEL = {
    "family": "grounding-dino",
    "image": {"kind": "transformers", "config": SWIN | {"drop_path_rate": 0.0}},
    "text": {"kind": "transformers", "config": BERT},
    "head": {"kind": "grounding-dino", "width": 32, "heads": 2, "hidden": 18, "drop_path": 0, "queries": 7}
    | {"encoder_layers": 1, "decoder_layers": 2, "strides": [8, 16], "scaled_logits": True},
    "preprocess": {"size": 32, "resize": "keep_ratio"},
    "tokenizer": {"name": "scenes", "length": 32},
    "phrases": 3,
}
OVERRIDES = (f"model={json.dumps(MODEL)}",)
"""Of the tiny grounding recipe. Its decoder layers share a box head, and its images are padded."""


def save_random(folder, model_type, **changes):
    """With BERT's ids for the delimiters, and no weight left at 0 or equal to another by accident."""
    import transformers

    words = [f"[unused{number}]" for number in range(1030)]
    words[200:200] = plain = [word for word in WORDS if word not in ".?"]
    del words[200 + len(plain) : 200 + 2 * len(plain)]
    special = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]", 1012: ".", 1029: "?"}
    tokenizer = transformers.BertTokenizer({special.get(number, word): number for number, word in enumerate(words)})
    images = transformers.GroundingDinoImageProcessor(size={"shortest_edge": 48, "longest_edge": 70})
    transformers.GroundingDinoProcessor(images, tokenizer).save_pretrained(folder)
    sizes = {"d_model": 64, "num_queries": 9, "num_feature_levels": 4, "max_text_len": 24, "auxiliary_loss": True}
    sizes |= {"encoder_layers": 2, "encoder_ffn_dim": 24, "encoder_attention_heads": 4}
    sizes |= {"decoder_layers": 3, "decoder_ffn_dim": 24, "decoder_attention_heads": 4}
    config = transformers.AutoConfig.for_model(
        model_type,
        backbone_config=transformers.AutoConfig.for_model(**SWIN, out_indices=[1, 2]),
        text_config=transformers.AutoConfig.for_model(**BERT, vocab_size=len(words)),
        **sizes | changes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForZeroShotObjectDetection.from_config(config)
    weights = {name: weight + 0.1 * torch.randn_like(weight) for name, weight in model.state_dict().items()}
    for name in weights:
        if name.removeprefix("model.decoder.").startswith(("bbox_embed", "class_embed")):
            head, layer, rest = name.removeprefix("model.decoder.").split(".", 2)
            weights[name] = weights[f"{head}.{layer if model_type.startswith('mm') else 0}.{rest}"].clone()
        if name.startswith(("model.decoder.layer_norm", "model.enc_output_norm")):  # Or every sigmoid saturates.
            weights[name] *= 0.3
    model.save_pretrained(folder, state_dict=weights)
    return folder
