"""The timm checkpoint that a model started from."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from gcu_zoo.errors import InputError
from gcu_zoo.models import timm_models
from gcu_zoo.models.registry import model_name


@dataclass(frozen=True)
class BaseModel:
    name: str  # It has the form timm/<architecture>.<tag>.
    license: str | None = None

    def __post_init__(self) -> None:
        if not self.name.startswith(timm_models.PREFIX) or not isinstance(self.license, str | None):
            raise ValueError("base_model is not valid")

    @classmethod
    def of(cls, arch: str) -> "BaseModel | None":
        """What `pretrained` loads for an architecture. None if timm has no weights for it."""
        if not arch.lower().startswith(timm_models.PREFIX):
            return None
        try:
            config = timm_models.pretrained_config(model_name(arch))
        except InputError:
            return None
        name = ".".join(filter(None, (config.architecture, config.tag)))
        return cls(timm_models.PREFIX + name, config.license)

    def network(self, needed_by: object, cache_dir: str | Path | None = None) -> nn.Module:
        """With timm's weights, in eval mode."""
        import timm

        try:
            # The name is checked, so that it is never a path or a repository.
            name = model_name(self.name).removeprefix(timm_models.PREFIX)
        except InputError as error:
            raise InputError(
                f"{needed_by} needs {self.name}, which this timm lacks. Upgrade timm."
            ) from error
        try:
            with torch.random.fork_rng(devices=[]), torch.device("cpu"):
                return timm.create_model(name, pretrained=True, cache_dir=cache_dir).eval()
        except Exception as error:  # timm passes on the errors of whichever client downloads.
            raise InputError(
                f"{needed_by} needs the weights of {self.name}, and timm can't get them: you may be offline."
                " They are downloaded once, and then kept in the Hugging Face cache (HF_HOME)."
                f" The cause: {' '.join(str(error).split())}"
            ) from error


def resembles(base: Mapping[str, Tensor], trained: Mapping[str, Tensor]) -> bool:
    """Whether most matrices and kernels point the way that the base's do, as no others would."""
    pairs = [(base[key], tensor) for key, tensor in trained.items() if key in base and tensor.dim() > 1]
    alike = [
        a.shape == b.shape and torch.cosine_similarity(a.flatten().float(), b.flatten().float(), 0) > 0.5
        for a, b in pairs
    ]
    return 2 * sum(map(bool, alike)) > len(alike)
