"""Overrides of the tiny grounding recipe: each model and option."""

_SMALL = "width: 12, heads: 3, hidden: 13, dropout: 0, encoder_layers: 1, decoder_layers: 2, strides: [8]"
HEADS = {
    "mdetr": (),
    "conditional": ("model.head.anchors=conditional",),
    "points": ("model.head={anchors: points, refine: true}",),
    "boxes": ("model.head={anchors: boxes, refine: true, denoising: 3, denoising_negatives: false}",),
    "dino": (
        "model.head={anchors: selected, refine: true, deformable: true, strides: [8, 16], denoising: 5}",
        "model.head.scoring=phrase",
    ),
    **{kind: (f"model.head={{kind: {kind}, {_SMALL}}}",) for kind in ("transvg", "vgtr", "reftr")},
    "owl": ("model.head={kind: owl}", "model.text.causal=true"),
}
BORROWED = (
    "model.image={kind: timm, name: test_resnet, frozen_statistics: true}",
    "model.text={kind: transformers, config: {model_type: bert, hidden_size: 16, num_hidden_layers: 1, "
    "num_attention_heads: 2, intermediate_size: 32, hidden_dropout_prob: 0, attention_probs_dropout_prob: 0}}",
)
KEEP_RATIO = (BORROWED[0], "model.preprocess.resize=keep_ratio", "data.augment.min_scale=0.6")
