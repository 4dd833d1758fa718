"""Decoders from a few numbers to a soft prompt, and the files that hold a learned one."""

from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bbt_ipt import files
from bbt_ipt.errors import BbtIptError
from bbt_ipt.hub import locate
from bbt_ipt.records import ModelInfo
from bbt_ipt.tasks.task import Framing, Task

FORMAT = 1
RECORD, WEIGHTS = "subspace.json", "subspace.safetensors"
SHIPPED = files.DATA / "subspaces"
_RANDOM_SPREAD = 0.5
_MOST_RANDOM_WEIGHTS = 500_000_000


def decode(weights: dict[str, Tensor], z: Tensor) -> Tensor:
    """z [K, d] -> prompts [K, L, hidden]: linear, tanh, linear; or one linear map if random."""
    if "hidden_weight" in weights:
        z = torch.tanh(z @ weights["hidden_weight"] + weights["hidden_bias"])
    origin = weights["origin"]
    return origin + (z @ weights["output_weight"]).view(len(z), *origin.shape)


@dataclass
class Subspace:
    """In its coordinates, 0 is the centre of the training tasks' codes and 1 is their spread."""

    name: str
    model: ModelInfo
    weights: dict[str, Tensor] = field(repr=False)
    checksum: str
    record: dict[str, Any] = field(default_factory=dict, repr=False)
    """All of subspace.json. A random subspace has none."""

    @property
    def dim(self) -> int:
        return len(self.weights.get("hidden_weight", self.weights["output_weight"]))

    @property
    def prompt_length(self) -> int:
        return len(self.weights["origin"])

    @property
    def tasks(self) -> list[dict[str, Any]]:
        return self.record.get("tasks", [])

    @property
    def codes(self) -> np.ndarray:
        return np.array([task["code"] for task in self.tasks]).reshape(-1, self.dim)

    def codes_like(self, framing: Framing) -> np.ndarray:
        """All codes: first those of tasks with labels in common, then of the same kind, best learned first."""
        words = {word.lower() for word in framing.words}

        def likeness(task: dict[str, Any]) -> tuple[float, bool, float]:
            own = {label.lower() for label in task["labels"]}
            gain = task["reconstructed_score"] - task["start_score"]
            return len(own & words) / max(1, len(own | words)), task["kind"] == framing.kind, gain

        return np.array([task["code"] for task in sorted(self.tasks, key=likeness, reverse=True)]).reshape(-1, self.dim)

    def decode(self, z: Tensor | np.ndarray) -> Tensor:
        return decode(self.weights, torch.as_tensor(z, dtype=torch.float32, device=self.weights["origin"].device))

    def encode(self, prompt: Tensor) -> np.ndarray:
        flat = prompt.to(self.weights["origin"]).flatten()
        return (flat @ self.weights["encoder_weight"] + self.weights["encoder_bias"]).cpu().numpy()

    def to(self, device: torch.device) -> "Subspace":
        moved = {name: weight.to(device) for name, weight in self.weights.items()}
        return Subspace(self.name, self.model, moved, self.checksum, self.record)

    def seen(self, task: Task) -> dict[str, Any] | None:
        """What MSF recorded of this task, if it trained on it."""
        key = (task.name, task.kind, sorted(task.labels))
        return next((t for t in self.tasks if (t["name"], t["kind"], sorted(t["labels"])) == key), None)

    def check_model(self, info: ModelInfo) -> None:
        if info.fingerprint != self.model.fingerprint:
            raise BbtIptError(
                f"The subspace {self.name} was learned for {self.model.name}, and the weights of {info.name} "
                "are not those. Use --subspace random, or learn one with `bbt-ipt msf --model`."
            )


def random_subspace(info: ModelInfo, dim: int, prompt_length: int, seed: int) -> Subspace:
    """BBT's projection. It needs only the embeddings' scale, so a server can keep its weights."""
    if dim * prompt_length * info.hidden_size > _MOST_RANDOM_WEIGHTS:
        raise BbtIptError("That random projection would take over 2 GB. Lower --dim or --prompt-length.")
    generator = np.random.default_rng([seed, dim, prompt_length])
    shape = (prompt_length, info.hidden_size)
    origin = generator.standard_normal(shape, dtype=np.float32) * info.embedding_scale
    projection = generator.standard_normal((dim, origin.size), dtype=np.float32)
    projection *= _RANDOM_SPREAD * info.embedding_scale / dim**0.5
    weights = {"origin": torch.from_numpy(origin), "output_weight": torch.from_numpy(projection)}
    return Subspace("random", info, weights, "random")


def save_subspace(folder: Path, model: ModelInfo, weights: dict[str, Tensor], record: dict[str, Any]) -> None:
    arrays = {name: weight.detach().cpu().numpy() for name, weight in weights.items()}
    files.write_arrays(folder / WEIGHTS, arrays)
    shape = {"dim": len(arrays["hidden_weight"]), "prompt_length": len(arrays["origin"])}
    head = {"format": FORMAT, "model": asdict(model), "checksum": files.digest_arrays(arrays)}
    files.write_json(folder / RECORD, head | shape | record)


def load_subspace(name: str | Path) -> Subspace:
    """From a folder, by the name of a shipped one, or from a hub repository."""
    shipped = not Path(name).exists() and (SHIPPED / name / RECORD).is_file()
    folder = SHIPPED / name if shipped else locate(name, RECORD, "subspace")
    record = files.read_json(folder / RECORD, FORMAT)
    with files.reading(folder / RECORD):
        arrays, _ = files.read_arrays(folder / WEIGHTS, record["checksum"])
        weights = {key: torch.from_numpy(array) for key, array in arrays.items()}
        shown = str(folder.resolve()) if Path(name).exists() else str(name)
        subspace = Subspace(shown, ModelInfo(**record["model"]), weights, record["checksum"], record)
        if len(subspace.codes) != len(record["tasks"]) or not record["templates"]:
            raise ValueError("its task codes or templates do not fit")
    return subspace
