"""Small mask classifiers: overrides for a fresh MaskFormer, and random models in transformers' layouts."""

import json

import torch

from data_pipelines.synthetic.occlusion import PANOPTIC_CLASSES

SWIN = {"model_type": "swin", "embed_dim": 4, "depths": [2, 1, 1, 1], "num_heads": [1, 1, 2, 2], "window_size": 2}
SWIN |= {"drop_path_rate": 0.0}
RESNET = {"model_type": "resnet", "embedding_size": 8, "hidden_sizes": [8, 8, 16, 16], "depths": [1, 1, 1, 1]}
RESNET |= {"out_indices": [1, 2, 3, 4]}
TIMM = {"model_type": "timm_backbone", "backbone": "test_resnet", "out_indices": [1, 2, 3, 4]}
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


def save_detr(folder, backbone=RESNET):
    import transformers

    sizes = {"d_model": 128, "encoder_layers": 1, "encoder_ffn_dim": 24, "encoder_attention_heads": 8}
    config = transformers.AutoConfig.for_model(
        **DETR | sizes,
        backbone_config=transformers.AutoConfig.for_model(**backbone),
        id2label=dict(enumerate(PANOPTIC_CLASSES)),
    )
    processor = transformers.DetrImageProcessor(size={"shortest_edge": 96, "longest_edge": 200})
    return _saved(folder, transformers.DetrForSegmentation, config, processor)


def _saved(folder, model_class, config, processor):
    """Returns the model and its processor. No weight is left at 0, and the queries differ from each other."""
    torch.manual_seed(0)
    model = model_class(config).eval()
    for name, weight in model.state_dict().items():
        if weight.is_floating_point() and not name.startswith("criterion"):
            weight += _noise_scale(name, weight) * torch.randn_like(weight)
    if hasattr(model, "mask_head"):
        _tell_queries_apart(model)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return model, processor


@torch.no_grad()
def _tell_queries_apart(detr):
    """They differ only in where they attend. So the tokens lose their mean, and the attention maps weigh more."""
    inner = detr.detr.model
    pixels = torch.nn.functional.interpolate(torch.randn(2, 3, 5, 7), (96, 144), mode="bicubic")
    features, _ = inner.backbone(pixels, torch.ones(2, 96, 144))[-1]
    inner.input_projection.bias -= inner.input_projection(features).mean((0, 2, 3))
    first, *_, last, bias = detr.mask_head.parameters()
    first[:, detr.config.d_model :] *= 100
    last *= 20
    # No class may win everywhere, and no mask fill the image.
    outputs = detr(pixels)
    detr.detr.class_labels_classifier.bias -= outputs.logits.mean((0, 1))
    bias -= outputs.pred_masks.mean() + 2 * outputs.pred_masks.std()


def _noise_scale(name, weight):
    if "encoder.layers" in name and name.startswith("detr."):  # More would make all of the image's tokens alike.
        return 0.02
    if name.startswith(("detr.", "bbox_attention.")) and ("q_proj" in name or "k_proj" in name):
        return 0.15  # It is wider, and attention that is too sharp magnifies rounding.
    if any(part in name for part in ("queries", "query_pos", "q_proj", "k_proj", "class")):
        return 1.0
    if name == "detr.model.input_projection.weight":
        return 10.0
    return 0.2 if weight.ndim == 2 else 0.03
