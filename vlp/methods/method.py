"""What the trainer asks of a family of models."""

import torch
from torch import Tensor, nn

from data_pipelines.batch import Batch
from data_pipelines.preprocess import Preprocess
from data_pipelines.sample import Field
from vlp.encoders.tokenizer import Tokenizer

Outputs = dict[str, Tensor]


class Method(nn.Module):
    """Owns every parameter, and never sees the optimiser or the launcher.

    ZeRO-3 sets two rules: touch a weight only inside its own module's `forward`, and call the same modules in the
    same order on every rank.
    """

    needs: frozenset[Field]
    preprocess: Preprocess
    tokenizer: Tokenizer

    def forward(self, batch: Batch) -> Outputs:
        """Tensors with one row for each sample. The trainer may call this on any part of the global batch."""
        raise NotImplementedError

    def batch_loss(self, outputs: Outputs, rows: slice) -> Tensor:
        """The share of the loss that falls to `rows`, given the outputs of the whole global batch. Uses no weight."""
        raise NotImplementedError

    def readings(self, outputs: Outputs) -> dict[str, Tensor]:
        """Scalars to log beside the loss."""
        return {}


class ExactScalar(nn.Module):
    """A learned number that stays fp32 when DeepSpeed casts the weights: bf16 would move a temperature in 3% steps."""

    def __init__(self, value: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.tensor([value]))
        self.rounding: Tensor | float = 0.0
        """What the cast took off the optimiser's fp32 copy. The trainer keeps it current."""

    def forward(self) -> Tensor:
        return self.weight.float() + self.rounding
