"""The output folder of a run: its recipe and checkpoint, and in the end the model."""

from pathlib import Path

import msgspec
import safetensors.torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from statecache.errors import InputError, UsageError
from statecache.files import write_file
from statecache.train.recipe import AnyRecipe


class RunFolder:
    def __init__(self, path: Path, recipe: AnyRecipe) -> None:
        """Refuses a folder that holds anything but a run of this same recipe."""
        self.path = path
        self.seed = path / "seed"  # a new model, before any training
        self._checkpoint = path / "checkpoint.safetensors"
        self._marker = path / "recipe.json"
        self._recipe = msgspec.json.format(msgspec.json.encode(recipe)) + b"\n"
        if self._marker.exists():
            has_work = any(entry != self._marker for entry in path.iterdir())
            if has_work and self._marker.read_bytes() != self._recipe:
                raise UsageError(f"{path} holds a run of another recipe: choose another -o")
        elif path.exists() and (not path.is_dir() or any(path.iterdir())):
            raise UsageError(f"{path} is in use, and not by a training run: choose another -o")

    def claim(self) -> None:
        """Mark the folder as this run's, before anything else is written there."""
        self.path.mkdir(parents=True, exist_ok=True)
        write_file(self._marker, self._recipe)

    def save_checkpoint(self, origin: str, steps_done: int, tensors: dict[str, Tensor]) -> None:
        metadata = {"origin": origin, "steps_done": str(steps_done)}
        write_file(self._checkpoint, safetensors.torch.save(tensors, metadata))

    def load_checkpoint(self, origin: str) -> tuple[int, dict[str, Tensor]]:
        """It holds only trainable tensors, so it needs the model and data that `origin` hashes."""
        if not self._checkpoint.exists():
            return 0, {}
        try:
            metadata = safe_open(self._checkpoint, "pt").metadata() or {}
            tensors = safetensors.torch.load_file(self._checkpoint)
        except SafetensorError as error:
            raise InputError(
                f"{self._checkpoint} is damaged ({error}): delete it to start again"
            ) from error
        if metadata.get("origin") != origin:
            raise UsageError(
                f"the data or the model has changed since {self.path} began: choose another -o"
            )
        return int(metadata["steps_done"]), tensors
