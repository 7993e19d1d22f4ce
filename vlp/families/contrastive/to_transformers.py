"""Writes a dual encoder as transformers' model, and checks it there."""

from pathlib import Path

from vlp.families.contrastive.export_check import require_same_vectors
from vlp.families.contrastive.export_obstacles import transformers_type
from vlp.families.contrastive.model import DualEncoder
from vlp.hub.export_check import Exported, resizing_like
from vlp.hub.transformers.export_inputs import cleaning_notes
from vlp.hub.transformers.writing import pipeline_example, their_inputs, write_two_towers

_LIBRARY = "transformers"


def write(module: DualEncoder, folder: Path, repository: str | None) -> Exported:
    from transformers import AutoModel

    weights = module.state_dict() | {"log_scale.weight": module.scale().log()}
    class_name = write_two_towers(
        module, folder, transformers_type(module.settings), AutoModel, weights, module.settings.embed_dim
    )
    theirs = AutoModel.from_pretrained(folder)(**their_inputs(module, folder))
    preprocess, notes = resizing_like(module.preprocess, "transformers")
    require_same_vectors(_LIBRARY, module, preprocess, theirs.image_embeds, theirs.text_embeds, theirs.logits_per_image)
    options = ""
    if class_name.startswith("Siglip") and (length := module.settings.tokenizer.length) != 64:
        options = f', tokenizer_kwargs={{"max_length": {length}}}'  # The pipeline pads to 64 unless it is told.
    example = pipeline_example("zero-shot-image-classification", repository, options)
    return Exported([class_name], notes + cleaning_notes(module), example)
