"""Training at native aspect ratios, on images that are not square."""

from itertools import product
from random import Random

import pytest
import torch
import transformers as hf
from PIL import Image

import vlp as library
from tests.support import foreign, runs
from vlp.modeling.collator import ImageTextBatch

COLOURS = ("red", "green", "blue")
SIDES = {"left": (0, 0, 0.3, 1), "right": (0.7, 0, 1, 1), "top": (0, 0, 1, 0.3), "bottom": (0, 0.7, 1, 1)}
CLASSES = [f"{colour} {side}" for colour, side in product(COLOURS, SIDES)]


def picture(name, random):
    """A band of colour along one side, in a picture up to four times as long as it is wide."""
    colour, side = name.split()
    size = random.sample([random.randint(20, 30), random.randint(40, 80)], 2)
    image = Image.new("RGB", size, (random.randint(160, 255),) * 3)
    image.paste(colour, [round(edge * length) for edge, length in zip(SIDES[side], size * 2, strict=True)])
    return image


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("bands"), Random(0)
    for name, number in product(CLASSES, range(10)):
        (folder / name).mkdir(exist_ok=True)
        picture(name, random).save(folder / name / f"{number}.png")
    return folder


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("siglip2")
    for part in foreign.transformers_model("siglip2")[:3]:
        part.save_pretrained(folder)
    return folder


@pytest.fixture
def unseen():
    random = Random(1)
    return [picture(name, random) for name in CLASSES * 5]


@pytest.mark.parametrize("on_host", [True, False], ids=["packed", "padded-as-on-a-gpu"])
def test_the_loss_and_gradients_are_transformers(published, unseen, tmp_path, monkeypatch, on_host):
    if not on_host:
        monkeypatch.setattr("vlp.encoders.vision.vit._is_on_host", lambda _: False)
    theirs, processor, tokenizer, options = foreign.transformers_model("siglip2")
    images = unseen[: len(CLASSES)]
    inputs = {**processor(images, return_tensors="pt"), **tokenizer(CLASSES, **options)}
    expected = theirs(**inputs, return_loss=True).loss
    expected.backward()

    model, tokens_seen = library.load(published, device="cpu"), []
    module, pixels = model.module, model.preprocess(images)
    module.use_loss(runs.tiny().loss)
    module.image.stack.register_forward_pre_hook(lambda _, arguments: tokens_seen.append(len(arguments[0])))
    identities = torch.arange(len(images))[:, None].expand(-1, 2)
    batch = ImageTextBatch(
        keys=CLASSES, replaced=[], images=pixels, text=model.tokenize(CLASSES), identities=identities
    )
    loss = sum(module.batch_loss(module(batch), slice(None)).values())
    loss.backward()
    torch.testing.assert_close(loss, expected)
    patches = inputs["pixel_attention_mask"]
    assert not patches.all() and tokens_seen == [patches.sum() if on_host else patches.numel()]

    # The importer puts their gradients in our layout, as it does weights.
    for weight in theirs.parameters():
        weight.data = weight.grad
    for part in (theirs, processor, tokenizer):
        part.save_pretrained(tmp_path)
    gradients = dict(library.load(tmp_path, device="cpu").module.named_parameters())
    for name, weight in module.named_parameters():
        torch.testing.assert_close(weight.grad, gradients[name].detach(), rtol=1e-3, atol=1e-5, msg=name)


def test_it_learns_from_scratch(photos, unseen, tmp_path):
    design = (
        "model.preprocess={size: 32, resize: patches, patch_size: 8}",
        *(f"model.image.{key}" for key in ("layers=1", "width=36", "pool=attention", "positions=sincos")),
        "model.text.layers=1",
    )
    steps = "train={steps: 150, batch_size: 24, save_every: 0, log_every: 50}", "optim.lr=0.003"
    model = library.load(runs.train(tmp_path, *design, *steps, f"data.train={photos}", "data.augment.crop_area=0.9"))
    best = [row[0].label for row in model.classify(unseen, CLASSES)]
    correct = sum(label == name for label, name in zip(best, CLASSES * 5, strict=True))
    assert correct >= 0.8 * len(unseen)  # The colour alone gives a quarter.


@pytest.mark.parametrize(
    "options",
    [
        ("optim.trained_layers=1", "train.cache_frozen=true"),
        ("tune.lora_rank=2", "tune.image_size=32", "data.augment={flip: true, rand_augment: 5, jitter: 0.4}"),
    ],
    ids=["frozen-layers", "tune"],
)
def test_a_published_model_is_fine_tuned_and_exported_back(vlp, published, photos, unseen, tmp_path, options):
    run, exported = tmp_path / "run", tmp_path / "exported"
    short = "train={steps: 3, batch_size: 8, precision: fp32}", "data.workers=0", "optim.lr=0.01", "result.keep=last"
    vlp("train", "finetune", f"init={published}", f"data.train={photos}", f"out={run}", *short, *options)
    vlp("export", run, exported, "--format", "transformers")
    inputs = hf.AutoImageProcessor.from_pretrained(exported)(unseen[:6], return_tensors="pt")
    theirs = hf.Siglip2Model.from_pretrained(exported).get_image_features(**inputs).pooler_output
    ours = library.load(run).embed_images(unseen[:6])
    torch.testing.assert_close(ours, torch.nn.functional.normalize(theirs), rtol=0, atol=1e-5)
    assert (ours - library.load(published).embed_images(unseen[:6])).abs().max() > 1e-3
