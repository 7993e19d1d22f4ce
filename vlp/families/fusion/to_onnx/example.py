"""The program in the card of a fusion model's ONNX export. It shows each head that the model has."""

from vlp.families.fusion.encoder.settings import RegionSettings
from vlp.families.fusion.model import FusionModel
from vlp.hub.onnx.inputs import READ_IMAGE, program_opening

_TOKENIZE = """tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")
tokenizer.encode_special_tokens = True  # Text that spells a special token stays text.


def tokenize(*texts):
    rows = tokenizer.encode_batch(texts)
    return {"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}
"""
_IMAGE = 'image = {"image": read_image("photo.jpg")}'
_REGIONS = """# From the model's detector: (N, {features}) features, and (N, 4) xyxy boxes as fractions of the image.
regions = np.load("regions.npz")
image = {{name: regions[name].astype(np.float32) for name in ("features", "boxes")}}"""
_TAGS = """tags = " ".join(regions["tags"])  # The names of the things that it found.
image["tag_ids"] = np.array(tokenizer.encode(tags).ids[1:] if tags else [], np.int64)"""
_SESSION = 'session = onnxruntime.InferenceSession(f"{folder}/model.onnx")'
_USES = {
    "matching": """
(logits,) = session.run(["itm_logits"], image | tokenize("a photo of a cat.", "a photo of a red ring."))
print((1 / (1 + np.exp(-logits))).tolist())  # How well each text matches.""",
    "answer": """
answers = json.loads(session.get_modelmeta().custom_metadata_map["answers"])
(logits,) = session.run(["vqa_logits"], image | tokenize("what is this?"))
print([answers[index] for index in logits.argmax(1)])""",
    "words": """
texts = tokenize("a red ring")
texts["input_ids"][0][2] = {mask}  # The mask token.
(logits,) = session.run(["mlm_logits"], image | texts)
print([tokenizer.id_to_token(logits[0, 2].argmax())])""",
    "pair": """
left, right = image, image
pair = {{f"left_{{name}}": left[name] for name in left}} | {{f"right_{{name}}": right[name] for name in right}}
(logits,) = onnxruntime.InferenceSession(f"{{folder}}/nlvr2.onnx").run(None, pair | tokenize("both have a ring"))
print((logits[:, 1] > logits[:, 0]).tolist())  # Whether each statement is true.""",
    "captions": r"""
encoder = onnxruntime.InferenceSession(f"{{folder}}/caption_encoder.onnx")
decoder = onnxruntime.InferenceSession(f"{{folder}}/caption_decoder.onnx")
keys_values, whole_image = encoder.run(None, image)
ids = [{start}]
while len(ids) < {length} and ids[-1] != {end}:  # Greedy decoding, from the start token to the end token.
    (logits,) = decoder.run(None, {{"keys_values": keys_values, "whole_image": whole_image, "input_ids": ids}})
    ids.append(int(logits.argmax()))
print([re.sub(r" (?=[.,!?;:])|(?<=\w) ([-']) ?(?=\w)", r"\1", tokenizer.decode(ids)).strip()])""",
}


def program(module: FusionModel, repository: str | None) -> str:
    settings, heads = module.settings, module.settings.predicts
    regions = settings.image if isinstance(settings.image, RegionSettings) else None
    modules = [name for name, head in (("json", "answer"), ("re", "captions")) if head in heads]
    lines = [program_opening(repository, modules, reads_images=not regions, tokenizes=True) + _TOKENIZE]
    if regions:
        lines += ["", _REGIONS.format(features=regions.features)]
        if regions.tags:
            lines.append(_TAGS)
    else:
        lines += [READ_IMAGE, "", _IMAGE]
    if {"matching", "answer", "words"} & set(heads):
        lines.append(_SESSION)
    values = {**module.special_tokens._asdict(), "length": settings.tokenizer.length}
    return "\n".join([*lines, *(use.format(**values) for head, use in _USES.items() if head in heads)])
