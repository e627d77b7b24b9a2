"""The settings that a checkpoint, a run folder or starting weights bring along."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gcu_zoo.errors import InputError
from gcu_zoo.training.arguments import FROM_DATA, Layer
from gcu_zoo.training.network import starting_weights
from gcu_zoo.training.run_folder import RunFolder
from gcu_zoo.yaml_files import read_yaml
from gcu_zoo.zoo.checkpoints import load_checkpoint

# A checkpoint is a weights file, so the classes that it names here are never imported.
OBJECT_KEYS = {"accelerator", "strategy", "logger", "callbacks", "plugins", "profiler"}
NOT_INHERITED = {"run_dir", "resume", "ckpt_path"}


@dataclass(frozen=True)
class Saved:
    """A checkpoint to go on from."""

    path: Path
    content: dict[str, Any]

    @classmethod
    def read(cls, ckpt_path: str | Path) -> "Saved":
        path = Path(ckpt_path).expanduser()
        path = RunFolder(path).checkpoint_file if path.is_dir() else path
        if not path.is_file():
            raise InputError(f"there is no checkpoint {path}. One is written at the end of each epoch.")
        return cls(path, load_checkpoint(path))

    @property
    def ours(self) -> dict[str, Any]:
        return self.content["gcu_zoo"]

    @property
    def home(self) -> RunFolder | None:
        """The run folder that this is the last checkpoint of."""
        folder = RunFolder(self.path.resolve().parent.parent)
        return folder if self.path.resolve() == folder.checkpoint_file and folder.record() else None

    @property
    def network_state(self) -> dict[str, Any]:
        return {key.removeprefix("network."): value for key, value in self.content["state_dict"].items()}

    def as_start_of(self, record: dict[str, Any], settings: dict[str, Any]) -> dict[str, Any]:
        """The checkpoint's content, made the first checkpoint of a run that branches off it."""
        run = {"rows": [], "train_seconds": 0.0} | self.ours.get("run", {}) | record | {"stopped": False}
        return self.content | {"gcu_zoo": self.ours | {"config": settings, "run": run}}

    def layer(self, command: str) -> Layer:
        if command == "fit" and self.home and self.home.config_file.exists():
            return folder_layer(self.home)
        config = self.ours["config"]
        trainer = {key: value for key, value in config.get("trainer", {}).items() if key not in OBJECT_KEYS}
        inherited = {
            "model": {key: value for key, value in config["model"].items() if key not in FROM_DATA},
            "data": config.get("data"),
            "trainer": trainer if command == "fit" else {"precision": trainer.get("precision")},
        }
        if command == "fit":
            inherited |= {
                key: config[key]
                for key in ("seed_everything", "gradient_rms", "feature_maps")
                if key in config
            }
        if "'class_path'" in repr(inherited):
            raise InputError(f"{self.path} names a class to import, which a checkpoint may not do.")
        return str(self.path), inherited


def folder_layer(folder: RunFolder) -> Layer:
    config = read_yaml(folder.config_file)
    spent = NOT_INHERITED | ({"publish_to"} if folder.result_file.exists() else set())
    return str(folder.config_file), {key: config[key] for key in config if key not in spent}


def precision_layer(folder: RunFolder) -> Layer:
    """A run keeps the precision that its first machine chose."""
    setting = (folder.record() or {}).get("setting", {})
    return str(folder.record_file), {"trainer": {"precision": setting.get("trainer.precision")}}


def weights_layer(source: str) -> Layer:
    weights = starting_weights(source)
    return source, {"model": dict(weights.model_args), "data": {"image_size": weights.image_size}}
