"""Write checkpoints whole or not at all."""

from pathlib import Path
from typing import Any

import torch
from lightning.pytorch.plugins import TorchCheckpointIO

from gcu_zoo.files import replacing


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning stages its file in the temporary folder, which isn't atomic across file systems."""

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        with replacing(Path(path)) as partial, partial.open("wb") as file:
            torch.save(checkpoint, file)
