"""Small random encoders in folders, laid out as on the Hub."""

import json

import timm
import torch
import transformers as hf
from safetensors.torch import save_file

from tests.support.foreign import STACK, WORDS, bert_tokenizer, shaken, transformers_model

COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}


def image_encoder(folder, kind):
    """Saves it. Returns its own library's function from a PIL image to a (1, width) vector."""
    torch.manual_seed(0)
    if kind in ("test_resnet", "test_vit", "mobilenetv3_small_050"):
        return _timm_encoder(folder, kind)
    if kind in ("clip", "siglip"):
        model, processor, tokenizer, _ = transformers_model(kind)
        tokenizer.save_pretrained(folder)
        network = model.vision_model
    elif kind == "dinov2":
        sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 70, "patch_size": 7}
        network = model = shaken(hf.Dinov2Model(hf.Dinov2Config(**sizes)))
        processor = hf.BitImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 28, "width": 28}, **COLOURS)
    else:  # A classifier, which has no pooler.
        model = shaken(hf.ViTForImageClassification(hf.ViTConfig(**STACK, image_size=32, patch_size=8)))
        network, processor = model.vit, hf.ViTImageProcessor(size={"height": 32, "width": 32}, **COLOURS)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)

    def embed(image):
        output = network(**processor(image, return_tensors="pt"))
        return output.last_hidden_state[:, 0] if kind == "vit" else output.pooler_output

    return embed


def _timm_encoder(folder, name):
    model = shaken(timm.create_model(name))
    model.pretrained_cfg |= {"mean": COLOURS["image_mean"], "std": COLOURS["image_std"], "crop_pct": 0.9}
    timm.models.save_for_hf(model, folder, safe_serialization=True)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    return lambda image: model.forward_head(model.forward_features(transform(image)[None]), pre_logits=True)


def text_encoder(folder, kind="bert"):
    """Saves it with a tokenizer. Returns a function from one text to its (tokens, width) vectors."""
    torch.manual_seed(0)
    words, tokenizer = len(WORDS), bert_tokenizer()
    if kind == "bert":  # As in the multilingual MiniLM, the padding id of its configuration is the start token's.
        model = hf.BertModel(hf.BertConfig(**STACK, vocab_size=words, max_position_embeddings=40, pad_token_id=2))
    elif kind == "roberta":
        model = hf.RobertaModel(hf.RobertaConfig(**STACK, vocab_size=words, max_position_embeddings=40, pad_token_id=0))
    elif kind == "t5":
        model = hf.T5EncoderModel(hf.T5Config(vocab_size=words, d_model=32, d_kv=8, d_ff=37, num_layers=1, num_heads=4))
    else:
        sizes = {"n_embd": 32, "n_layer": 1, "n_head": 4, "n_positions": 40, "bos_token_id": 2, "eos_token_id": 3}
        model = hf.GPT2Model(hf.GPT2Config(vocab_size=words, **sizes))
    shaken(model).save_pretrained(folder)
    tokenizer.save_pretrained(folder)

    def states(text, length=None):
        ids = tokenizer(text, truncation=bool(length), max_length=length, return_tensors="pt")["input_ids"]
        return model(ids).last_hidden_state[0]

    return states


def add_modules(folder, pooling, dense=None, last="Normalize", length=16):
    """The files of sentence-transformers. `dense` is a linear layer, which Tanh follows."""
    paths = {"Transformer": "", "Pooling": "1_Pooling", **({"Dense": "2_Dense"} if dense else {}), last: "3_Last"}
    modules = [{"path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in paths.items()]
    files = {"modules.json": modules, "1_Pooling/config.json": pooling}
    files["sentence_bert_config.json"] = {"max_seq_length": length, "do_lower_case": False}
    if dense:
        activation = "torch.nn.modules.activation.Tanh"
        files["2_Dense/config.json"] = {"out_features": dense.out_features, "activation_function": activation}
    for name, contents in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(contents))
    if dense:
        weights = {f"linear.{name}": weight for name, weight in dense.state_dict().items()}
        save_file(weights, folder / "2_Dense" / "model.safetensors")
