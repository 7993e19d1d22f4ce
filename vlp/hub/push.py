"""Uploads a model to the Hugging Face Hub, as one commit."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError, first_words
from data_pipelines.progress import console
from vlp.hub.exporting import Format, export
from vlp.hub.folder import TOKENIZER_FILES
from vlp.modeling.module import TrainingModule

# What an earlier push may have left. Beside the new files, it could be loaded in their place.
_MODEL_FILES = [
    *("vlp.json", "config.json", "open_clip_config.json", "scoring.json", "preprocessor_config.json"),
    *("model.safetensors", "open_clip_model.safetensors", "image_model.onnx*", "text_model.onnx*"),
    *("model.onnx*", "nlvr2.onnx*", "caption_encoder.onnx*", "caption_decoder.onnx*"),
    *("tokenizer/*", *TOKENIZER_FILES),
]


def push(
    module: TrainingModule,
    repository: str,
    format: Format,
    private: bool,
    token: str | None,
    phrases: Sequence[str] | None = None,
    open_text: bool = False,
) -> str:
    """Returns the repository's URL. It is made only once the export has passed its check."""
    from huggingface_hub import HfApi, get_token, whoami
    from huggingface_hub.utils import validate_repo_id

    if not (token := token or get_token()):
        raise InputError("Pushing needs a Hub token with write access. Run `hf auth login`, or set HF_TOKEN.")
    hub = HfApi(token=token)
    try:
        validate_repo_id(repository)
        # A wrong token shows before the export, which can take minutes. The Hub allows few such questions.
        user = whoami(token, cache=True)["name"]
        repository = repository if "/" in repository else f"{user}/{repository}"
    except Exception as error:  # The client's errors share no narrower base.
        raise _refused(repository, error, token) from None
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch) / "model"
        for note in export(module, folder, format, repository, phrases, open_text).notes:
            console.print(note)
        try:
            url = hub.create_repo(repository, private=private or None, exist_ok=True)
            if private and not hub.model_info(repository).private:
                raise InputError(f"{repository} exists and is public. Make it private first, or choose another name.")
            hub.upload_folder(
                repo_id=repository, folder_path=folder, delete_patterns=_MODEL_FILES, commit_message="Upload with vlp"
            )
        except InputError:
            raise
        except Exception as error:
            raise _refused(repository, error, token) from None
    return str(url)


def _refused(repository: str, error: Any, token: str) -> InputError:
    status = getattr(getattr(error, "response", None), "status_code", None)
    causes = {
        401: "The Hub does not accept the token. ",
        403: "The token may not write there, or the account is full. ",
        429: "The Hub has had too many requests or commits from you: push again later. ",
    }
    # An upload's own URL is signed.
    detail = first_words(Exception(re.sub(r"\?\S+", "", str(error).replace(token, "the token"))))
    return InputError(f"Cannot push to {repository}. {causes.get(status or 0, '')}{detail}")
