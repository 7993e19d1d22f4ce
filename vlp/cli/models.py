"""`vlp classify` and `vlp eval`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from data_pipelines.errors import InputError
from data_pipelines.sample import DEFAULT_TEMPLATE
from vlp.cli.options import AsJson, Data, Images, ModelName, Split, Templates


def classify(
    model: ModelName,
    images: Annotated[list[str], Argument(metavar="IMAGE...", help="Image files.")],
    label: Annotated[list[str] | None, Option(help="A candidate label; repeat it for each.")] = None,
    labels: Annotated[Path | None, Option(help="A text file with one label a line.")] = None,
    templates: Templates = None,
    as_json: AsJson = False,
) -> None:
    """Score images against labels of your choice."""
    lines = labels.read_text(encoding="utf-8-sig", errors="replace").splitlines() if labels else []
    names = [name.strip() for name in [*(label or []), *lines] if name.strip()]
    if not names:
        raise InputError("Give labels with --label, or a file of them with --labels.")
    from vlp import load

    ranked = load(model).classify(images, names, templates=templates or DEFAULT_TEMPLATE)
    for image, predictions in zip(images, ranked, strict=True):
        if as_json:
            print(json.dumps({"image": image, "predictions": [asdict(prediction) for prediction in predictions]}))
        else:
            print(image, *(f"{prediction.label} {prediction.score:.3f}" for prediction in predictions[:5]), sep="  ")


def eval(
    model: ModelName,
    task: Annotated[str, Argument(metavar="TASK", help="classification or retrieval.")],
    data: Data,
    images: Images = None,
    split: Split = None,
    templates: Templates = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a model zero-shot."""
    from data_pipelines.workers import spare_workers
    from vlp import load
    from vlp.evaluation.tasks import EvalSettings, Evaluation
    from vlp.train.recipe import checked

    tree = {"task": task, "data": data, "images": images, "split": split, "templates": templates or [DEFAULT_TEMPLATE]}
    evaluation, loaded = Evaluation(checked(EvalSettings, tree)), load(model)
    result = evaluation.run(loaded, spare_workers(loaded.device))
    if as_json:
        print(json.dumps(result._asdict()))
    else:
        print(*(f"{name:<24}{value:.4f}" for name, value in result.metrics.items()), sep="\n")
        print(*(f"{name:<24}{value}" for name, value in result.protocol.items()), sep="\n")
