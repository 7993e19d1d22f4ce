"""Traces a module into an ONNX graph, and runs a written file in onnxruntime."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from data_pipelines.errors import InputError, first_words
from data_pipelines.progress import progress_bar
from vlp.hub.export_check import refusal

OPSET = 20
VaryingAxes = Mapping[str, Mapping[int, str]]
"""For each input whose shape varies, a name for each such axis."""


class _Function(nn.Module):
    """Makes the weights that a function uses the parameters of its graph."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, inputs: dict[str, Tensor]) -> Any:
        with _AreaByMatrices():
            return self.function(**inputs)


class _AreaByMatrices(TorchFunctionMode):
    """ONNX has no adaptive pooling, so `interpolate(mode="area")` becomes a matrix product for each axis."""

    def __torch_function__(self, function: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not nn.functional.interpolate or kwargs["mode"] != "area":
            return function(*args, **kwargs or {})
        planes, size = args[0], kwargs["size"]
        rows, columns = size if isinstance(size, Sequence) else (size, size)
        return _averaging(rows, planes.shape[2]) @ planes @ _averaging(columns, planes.shape[3]).T


def _averaging(new_length: int, length: int) -> Tensor:
    """(new_length, length): the mean of the cells that each new one overlaps."""
    new, old = torch.arange(new_length)[:, None], torch.arange(length)
    overlaps = (old * new_length < (new + 1) * length) & ((old + 1) * new_length > new * length)
    return overlaps / overlaps.sum(1, keepdim=True)


def trace(
    module: nn.Module,
    function: Callable[..., Any],
    examples: Mapping[str, Tensor],
    axes: VaryingAxes,
    outputs: Sequence[str] | None = None,
) -> Any:
    """The `torch.onnx.ONNXProgram` of `function(**examples)`. It holds only those weights of `module` that it uses."""
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    for talkative in ("torch.onnx", "torch.export", "onnxscript", "onnx_ir"):
        logging.getLogger(talkative).setLevel(logging.ERROR)
    with _as_refusal(), warnings.catch_warnings(action="ignore"), progress_bar() as progress:
        progress.add_task("Tracing the model", total=None)
        program = torch.onnx.export(
            _Function(module, function).eval(),
            kwargs={"inputs": dict(examples)},
            input_names=list(examples),
            output_names=outputs,
            dynamic_shapes={"inputs": {name: dict(axes.get(name, {})) for name in examples}},
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    # The metadata holds a stack trace for each node, with local paths.
    ClearMetadataAndDocStringPass()(program.model)
    return program


class OnnxSession:
    """A file in onnxruntime, on the CPU. The `inner` values of its graph are returned beside its outputs."""

    def __init__(self, path: Path, inner: Sequence[str] = ()) -> None:
        import onnx
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = torch.get_num_threads()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(path.parent))
        # Protocol buffers merge when they are concatenated, so it is the file itself that runs.
        added = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in inner]))
        with _as_refusal():
            self._session = onnxruntime.InferenceSession(
                path.read_bytes() + added.SerializeToString(), options, providers=["CPUExecutionProvider"]
            )

    def __call__(self, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
        with _as_refusal():
            results = self._session.run(None, {name: np.asarray(value) for name, value in inputs.items()})
        names = [output.name for output in self._session.get_outputs()]
        return dict(zip(names, map(torch.from_numpy, results), strict=True))


@contextmanager
def _as_refusal() -> Iterator[None]:
    try:
        yield
    except (InputError, OSError):
        raise
    except Exception as error:  # Tracing, translating and running fail in many ways.
        raise refusal("ONNX", first_words(error.__cause__ or error)) from error
