"""The layout of a run's folder."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def recipe(self) -> Path:
        return self.path / "recipe.yaml"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def model(self) -> Path:
        return self.path / "model"

    @property
    def checkpoint_folder(self) -> Path:
        return self.path / "checkpoints"

    def checkpoint(self, step: int) -> Path:
        return self.checkpoint_folder / f"step-{step:08d}"

    def checkpoints(self) -> list[Path]:
        """Oldest first. A checkpoint has its name only once it is whole."""
        return sorted(self.checkpoint_folder.glob("step-" + "[0-9]" * 8))
