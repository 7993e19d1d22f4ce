"""Small mask classifiers: overrides for a fresh MaskFormer, and random models in transformers' layouts."""

import json

import torch

from data_pipelines.synthetic.occlusion import PANOPTIC_CLASSES

SWIN = {"model_type": "swin", "embed_dim": 4, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 2, 2], "window_size": 2}
SWIN |= {"drop_path_rate": 0.0}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
RESNET |= {"out_indices": [1, 2, 3, 4]}
DETR = {"model_type": "detr", "d_model": 16, "num_queries": 9, "dropout": 0.0, "decoder_layers": 2}
DETR |= {"decoder_ffn_dim": 24, "decoder_attention_heads": 2}
MASKFORMER = {"model_type": "maskformer", "fpn_feature_size": 64, "mask_feature_size": 12, "use_auxiliary_loss": True}
MODEL = {
    "family": "mask_classification",
    "image": {"config": SWIN},
    "config": MASKFORMER | {"decoder_config": DETR},
    "preprocess": {"size": 32, "resize": "keep_ratio", "size_divisor": 32},
}
TRAINING = (
    "data={train: 'scenes:panoptic:32', workers: 0}",
    "train={steps: 4, batch_size: 8, micro_batch_size: null, log_every: 1, save_every: 2, precision: fp32}",
    "train.compile=false",
    # Adam would make whole steps of the rounding noise in gradients that should be 0.
    "optim={lr: 0.001, eps: 0.001, warmup: 2}",
)
OVERRIDES = (f"model={json.dumps(MODEL)}", *TRAINING)
"""Of the tiny recipe."""
SIZE = {"shortest_edge": 48, "longest_edge": 90}


def save_maskformer(folder, backbone=SWIN, classes=PANOPTIC_CLASSES, size=SIZE, **changes):
    import transformers

    config = transformers.AutoConfig.for_model(
        **MASKFORMER | changes,
        backbone_config=transformers.AutoConfig.for_model(**backbone),
        decoder_config=transformers.AutoConfig.for_model(**DETR),
        id2label=dict(enumerate(classes)),
    )
    processor = transformers.MaskFormerImageProcessor(size=size)
    return _saved(folder, transformers.MaskFormerForInstanceSegmentation, config, processor)


def _saved(folder, model_class, config, processor):
    """Returns the model and its processor. No weight is left at 0, and the queries differ from each other."""
    torch.manual_seed(0)
    model = model_class(config).eval()
    for name, weight in model.state_dict().items():
        if weight.is_floating_point() and not name.startswith("criterion"):
            is_sharpened = any(part in name for part in ("queries", "query_pos", "q_proj", "k_proj", "class"))
            weight += (1.0 if is_sharpened else 0.2 if weight.ndim == 2 else 0.03) * torch.randn_like(weight)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor
