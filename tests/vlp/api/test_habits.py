"""The Python API, with data and mistakes as researchers have them."""

import datasets
import numpy as np
import pandas
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, DataLoader, Subset
from torchvision.transforms import v2

import vlp
from data_pipelines.dataset.opening import open_dataset
from data_pipelines.dataset.python_data import offering
from tests.support.files import entries, jpeg, write_files
from tests.vlp.api.test_fit import fit

COLOURS = ["red", "green"]


class Squares(list):
    classes = COLOURS


def squares():
    return Squares((Image.new("RGB", (8 + n, 8), COLOURS[n % 2]), n % 2) for n in range(4))


def table():
    images, labels = zip(*squares(), strict=True)
    features = datasets.Features(image=datasets.Image(), label=datasets.ClassLabel(names=COLOURS))
    return datasets.Dataset.from_dict({"image": images, "label": labels}, features)


def opened(data):
    with offering() as name_of:
        return open_dataset(name_of(data))


@pytest.mark.parametrize(
    "data",
    [
        lambda: Subset(squares(), [0, 1]),
        lambda: ConcatDataset([squares(), squares()]),
        lambda: DataLoader(squares(), batch_size=None),
        lambda: table().to_iterable_dataset(),
        lambda: table().with_format("torch"),
        lambda: table().with_format("numpy"),
        lambda: table().with_transform(lambda rows: rows | {"image": [image.convert("L") for image in rows["image"]]}),
    ],
)
def test_labels_keep_their_names_through_every_wrapper(data):
    samples = opened(data()).read(0, 0, 2)
    assert [(sample.label, sample.captions) for sample in samples] == [
        (0, ("a photo of a red.",)),
        (1, ("a photo of a green.",)),
    ]


def test_an_iterable_without_class_names_is_warned_of(capsys):
    opened(iter(squares()))
    assert "attribute `classes`" in " ".join(capsys.readouterr().err.split())


def test_a_dict_or_data_frame_has_a_tables_column_names():
    rows = [{"Image": image, "sentence": f"number {n}", "labels": n} for image, n in squares()]
    for data in (rows, pandas.DataFrame(rows)):
        (sample,) = opened(data).read(0, 1, 2)
        assert (sample.captions, sample.label) == (("number 1",), 1)
    with pytest.raises(vlp.InputError, match="rename_column"):
        opened(table().rename_column("label", "odd"))


def test_numbered_keys_are_all_captions_as_in_a_table():
    image = squares()[0][0]
    rows = [{"image": image, "Caption 1": "a", "caption_2": "b", "title": "c"}, {"image": image, "Caption 1": "d"}]
    for data in (rows, pandas.DataFrame(rows)):
        assert [sample.captions for sample in opened(data).read(0, 0, 2)] == [("a", "b"), ("d",)]


def test_text_labels_beside_captions_are_counted(capsys):
    rows = [{"image": squares()[0][0], "text": "a boot", "category": "shoes" if n > 96 else n} for n in range(100)]
    assert [sample.label for sample in opened(rows).read(0, 96, 98)] == [96, None]
    assert capsys.readouterr().err.count("Found 3 in the 100 items checked, such as 'shoes'") == 1
    stream = opened(iter(rows)).endless()
    assert [next(stream).label for _ in rows][96:] == [96, None, None, None]
    assert capsys.readouterr().err.count("in a later item, such as 'shoes'") == 1


def test_the_loader_takes_bare_images_by_the_kind_of_error_and_not_its_words(tmp_path):
    for name, files in {"plain": ["a.jpg"], "masked": ["images/a.jpg", "masks/a.jpg"]}.items():
        folder = write_files(tmp_path / name, dict.fromkeys(files, jpeg()))
        assert next(iter(vlp.dataloader(folder, 1)))["text"] == [""]
    folder = write_files(tmp_path / "--bare-images", {"a.jpg": jpeg(), "b.jpg": jpeg(), "a.xml": "<annotation><size>"})
    with pytest.raises(vlp.InputError, match="not valid XML"):
        vlp.dataloader(folder, 1)


def test_any_edited_caption_makes_a_list_other_data():
    pairs = [(squares()[0][0], "a square")] * 100
    assert opened(pairs).fingerprint != opened([*pairs[:99], (pairs[0][0], "a box")]).fingerprint


def test_the_loader_mixes_sources_has_a_length_and_refuses_uneven_images():
    loader = vlp.dataloader([{"path": squares(), "weight": 3}, "scenes:train:96"], 8, steps=2)
    assert len(loader) == 2
    assert sum(text in ("a photo of a red.", "a photo of a green.") for batch in loader for text in batch["text"]) == 12
    with pytest.raises(vlp.InputError, match="crop or resize"):
        next(iter(vlp.dataloader(squares(), 4, transform=v2.ToImage())))


@pytest.mark.parametrize("answer", [np.True_, torch.tensor(True)])
def test_any_librarys_true_ends_a_run_whose_model_is_never_a_later_runs(tmp_path, answer):
    with torch.no_grad():
        stopped = fit(tmp_path, [lambda row: answer])
    assert len(stopped.metrics) < len(fit(tmp_path).metrics)
    with pytest.raises(vlp.InputError, match="replaced since"):
        _ = stopped.model


def test_labels_are_embedded_again_after_the_module_is_trained(tiny_run):
    model, image = vlp.load(tiny_run), entries("scenes:train:96")[0].image
    weight = model.module.text_projection.weight
    before = model.classify(image, COLOURS)
    with torch.no_grad():
        weight.neg_()
    assert model.classify(image, COLOURS)[0].label != before[0].label
    model.module.text_projection.weight.data.neg_()
    assert model.classify(image, COLOURS) == before


def test_mistakes_get_a_message(tiny_run, tmp_path):
    model = vlp.load(tiny_run)
    pixels = model.preprocess(squares()[0][0])
    assert model.module.encode_image(pixels.float()).equal(model.module.encode_image(pixels))
    for reason, call in [
        ("0 to 255", lambda: model.module.encode_image(pixels / 255)),
        ("0 to 255", lambda: model.module.encode_image(pixels.permute(0, 3, 1, 2))),
        ("model.tokenize", lambda: model.module.encode_text(["a ring"])),
        ("no images", lambda: model.preprocess([])),
        ("run.model", lambda: vlp.evaluate(model.module, "classification", squares())),
        ("list of functions", lambda: fit(tmp_path, print)),
        ("vlp.evaluate", lambda: fit(tmp_path, eval={"a": {"task": "classification", "data": table()}})),
        ("is a dict", lambda: vlp.register_task("mine", higher_is_better=True)),
        ("no arguments", lambda: vlp.objective(torch.nn.Linear)),
    ]:
        with pytest.raises(vlp.InputError, match=reason):
            call()
