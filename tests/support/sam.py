"""A tiny random SAM as transformers saves it, and the masks that transformers' own classes give."""

import torch


def save_tiny_sam(folder):
    from transformers import SamConfig, SamImageProcessor, SamModel, SamProcessor

    vision = {"hidden_size": 16, "output_channels": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "mlp_dim": 32}
    vision |= {"image_size": 128, "window_size": 3, "global_attn_indexes": [1], "num_pos_feats": 8}
    config = SamConfig(
        vision_config=vision,
        prompt_encoder_config={"hidden_size": 16, "image_size": 128, "mask_input_channels": 4},
        mask_decoder_config={"hidden_size": 16, "mlp_dim": 32, "num_attention_heads": 2, "iou_head_hidden_dim": 16},
    )
    model, generator = SamModel(config), torch.Generator().manual_seed(0)
    for name, weight in model.state_dict().items():  # As it is made, the image would hardly matter.
        if weight.ndim > 1:
            weight.copy_(0.3 * torch.randn(weight.shape, generator=generator))
        elif "norm" not in name:
            weight.zero_()
    model.save_pretrained(folder)
    sizes = {"size": {"longest_edge": 128}, "pad_size": {"height": 128, "width": 128}}
    SamProcessor(SamImageProcessor(**sizes)).save_pretrained(folder)
    return folder


def transformers_masks(folder, image, boxes):
    """(K, H, W) bool"""
    from transformers import SamModel, SamProcessor

    model, processor = SamModel.from_pretrained(folder), SamProcessor.from_pretrained(folder)
    inputs = processor(image, input_boxes=[[list(box) for box in boxes]], return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs, multimask_output=False).pred_masks
    (masks,) = processor.post_process_masks(logits, inputs["original_sizes"], inputs["reshaped_input_sizes"])
    return masks[:, 0].numpy()
