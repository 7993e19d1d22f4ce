"""Splits an encoder's output into one row of bytes for each image or text, and puts such rows together again."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from data_pipelines.streaming.batch import Tokens
from data_pipelines.streaming.transfer import to_device
from vlp.encoders.attention import Grid

Output = Tensor | list[Tensor]


class RowFormat(NamedTuple):
    """The types and shapes of an output, which is a tensor or a list of feature maps."""

    dtypes: tuple[torch.dtype, ...]
    shapes: tuple[tuple[int, ...], ...]
    """Of each tensor, past its first dimension."""
    sizes: tuple[int, ...]
    """The bytes that each tensor adds to a row. Empty if a row has a vector for each of its text's tokens."""
    is_list: bool = False
    is_padded: bool = False
    """Whether the tokens come as (B, longest, width), rather than packed."""

    @staticmethod
    def of(output: Output, inputs: Tensor | Tokens) -> "RowFormat":
        parts = parts_of(output)
        dtypes, count = tuple(part.dtype for part in parts), count_of(inputs)
        if isinstance(inputs, Tokens) and (parts[0].ndim == 3 or len(parts[0]) != count):
            return RowFormat(dtypes, (tuple(parts[0].shape[-1:]),), (), is_padded=parts[0].ndim == 3)
        shapes = tuple(tuple(part.shape[1:]) for part in parts)
        return RowFormat(dtypes, shapes, tuple(part.nbytes // count for part in parts), isinstance(output, list))

    def split(self, output: Output, inputs: Tensor | Tokens) -> list[bytes]:
        parts = parts_of(output)
        if self.sizes:
            rows = torch.cat([_as_bytes(part).view(count_of(inputs), -1) for part in parts], 1)
            return [row.tobytes() for row in rows.numpy()]
        assert isinstance(inputs, Tokens)
        packed = parts[0][Grid.of(inputs).token_mask] if self.is_padded else parts[0]
        texts = _as_bytes(packed).view(len(inputs.ids), -1).split(inputs.offsets.diff().tolist())
        return [text.numpy().tobytes() for text in texts]

    def joined(self, rows: Sequence[bytes], inputs: Tensor | Tokens, device: torch.device) -> Output:
        data = to_device(torch.frombuffer(bytearray().join(rows), dtype=torch.uint8), device)
        columns = data.view(len(rows), -1).split(list(self.sizes), 1) if self.sizes else [data]
        parts = [
            column.flatten().view(dtype).view(-1, *shape)
            for column, dtype, shape in zip(columns, self.dtypes, self.shapes, strict=True)
        ]
        if self.is_padded:
            assert isinstance(inputs, Tokens)
            return Grid.of(inputs).padded(parts[0])
        return parts if self.is_list else parts[0]


def parts_of(output: Output) -> list[Tensor]:
    return output if isinstance(output, list) else [output]


def count_of(inputs: Tensor | Tokens) -> int:
    return len(inputs.offsets) - 1 if isinstance(inputs, Tokens) else len(inputs)


def _as_bytes(tensor: Tensor) -> Tensor:
    return tensor.cpu().contiguous().view(-1).view(torch.uint8)
