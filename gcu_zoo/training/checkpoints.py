"""Write checkpoints whole or not at all, and read them without running anything they name."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from gcu_zoo.errors import InputError
from gcu_zoo.files import FORMAT, replacing


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages its file in the temporary folder, which isn't atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)


def read_checkpoint(path: Path) -> dict[str, Any]:
    if not path.is_file():
        raise InputError(f"there is no checkpoint {path}.")
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True)
        version = checkpoint["gcu_zoo"]["format"]
    except Exception as error:
        raise InputError(f"{path} is damaged, or isn't a gcu-zoo checkpoint.") from error
    if version != FORMAT:
        raise InputError(f"{path} has format {version}: it needs a newer gcu-zoo.")
    return checkpoint
