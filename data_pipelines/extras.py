"""The optional libraries, by the extra of pyproject.toml that installs them."""

from importlib.metadata import distributions

from data_pipelines.errors import InputError

EXTRAS = {
    "captions": ("pycocoevalcap",),
    "datasets": ("datasets",),
    "gcs": ("gcsfs",),
    "lora": ("peft",),
    "onnx": ("onnx", "onnxruntime", "onnxscript"),
    "s3": ("s3fs",),
    "tensorboard": ("tensorboard",),
    "wandb": ("wandb",),
}


def require_extra(extra: str, purpose: str) -> None:
    # Not by importing, which a user's folder such as ./datasets or ./wandb would satisfy.
    if missing := [name for name in EXTRAS[extra] if not any(distributions(name=name))]:
        raise InputError(f"{purpose} needs {' and '.join(missing)}. Run: pip install 'vlp[{extra}]'")
