"""The program in the card of a grounding model's ONNX export. No class name is ever part of its code."""

from vlp.families.grounding.grounding_dino.prompts import DelimitedPromptEncoder
from vlp.families.grounding.model import GroundingModel
from vlp.hub.export_check import EXAMPLE_LABELS
from vlp.hub.onnx.inputs import READ_IMAGE, program_opening

_SESSION = 'session = onnxruntime.InferenceSession(f"{folder}/model.onnx")\n'
_FIXED = '''names = json.loads(session.get_modelmeta().custom_metadata_map["names"])

{read_image}

def detect(path, threshold={threshold}):
    """(name, score, [x0, y0, x1, y1]) for each box, best first."""
    inputs = {{"image": read_image(path), "threshold": np.array(threshold, np.float32)}}
    boxes, scores, labels = session.run(None, inputs)
    return list(zip([names[label] for label in labels], scores.tolist(), boxes.tolist()))


print(detect("photo.jpg"))
'''
_OPEN = '''{read_image}

def detect(path, phrases, threshold={threshold}):
    """(phrase, score, [x0, y0, x1, y1]) for each box, best first."""
    inputs, found = {{"image": read_image(path), "threshold": np.array(threshold, np.float32)}}, []
    for names, text in prompts(phrases):
        boxes, scores, labels = session.run(None, inputs | text)
        found += zip([names[label] for label in labels], scores.tolist(), boxes.tolist())
    return sorted(found, key=lambda detection: -detection[1])


print(detect("photo.jpg", {labels}))
'''
_TOKENIZER = 'tokenizer = Tokenizer.from_file(f"{folder}/tokenizer.json")\n'
_AS_TEXT = "tokenizer.encode_special_tokens = True  # Text that spells a special token stays text.\n"
_SEPARATE_PHRASES = '''

def prompts(phrases):
    """Yields the phrases, with the file's text inputs. Each is encoded alone, so one run takes them all."""
    rows = tokenizer.encode_batch([phrase.strip() for phrase in phrases])
    if len(rows[0].ids) > {length}:
        raise ValueError("A phrase is past the model's {length} tokens.")
    yield phrases, {{"input_ids": [row.ids for row in rows], "attention_mask": [row.attention_mask for row in rows]}}
'''
_JOINED_PHRASES = '''

def tokenize(phrases):
    """One prompt's token ids, and which of them make each phrase."""
    text, spans = "", []
    for phrase in map(str.strip, phrases):{joining}
    tokens = tokenizer.encode(text)
    starts, ends = np.array(tokens.offsets).T
    return {{"input_ids": tokens.ids, "phrase_tokens": np.array([(starts < b) & (ends > a) for a, b in spans])}}


def prompts(phrases):
    """Yields as many phrases at a time as one prompt holds, with the file's text inputs."""
    while phrases:
        count = min(len(phrases), {phrases})
        while len((text := tokenize(phrases[:count]))["input_ids"]) > {length}:
            if not (count := count - 1):
                raise ValueError(f"{{phrases[0]!r}} is past the model's {length} tokens.")
        yield phrases[:count], text
        phrases = phrases[count:]
'''
_JOINING = """
        if text:
            text += " " if text.endswith(".") else ". "
        spans.append((len(text), len(text) + len(phrase)))
        text += phrase"""
_DELIMITED_JOINING = """
        phrase = phrase.lower().replace(".", " ").replace("?", " ")
        spans.append((len(text), len(text) + len(phrase)))
        text += f"{phrase}. \""""


def program(module: GroundingModel, has_fixed_classes: bool, repository: str | None) -> str:
    modules = ["json"] if has_fixed_classes else []
    opening = program_opening(repository, modules, reads_images=True, tokenizes=not has_fixed_classes) + _SESSION
    values = {"read_image": READ_IMAGE, "threshold": module.settings.threshold}
    if has_fixed_classes:
        return opening + _FIXED.format(**values)
    return f"{opening}{prompt_code(module)}\n{_OPEN.format(labels=EXAMPLE_LABELS, **values)}"


def prompt_code(module: GroundingModel) -> str:
    """The part that defines `prompts`, given `folder`, `np` and `Tokenizer`. The export's check runs it."""
    settings = module.settings
    joining = _DELIMITED_JOINING if isinstance(module.encode, DelimitedPromptEncoder) else _JOINING
    template = _SEPARATE_PHRASES if module.encode.separately else _JOINED_PHRASES
    functions = template.format(joining=joining, phrases=settings.phrases, length=settings.tokenizer.length)
    return _TOKENIZER + (_AS_TEXT if settings.tokenizer.clean else "") + functions
