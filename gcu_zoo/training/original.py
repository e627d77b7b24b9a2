"""The trained network that a matched run starts from: what it is converted from, and distilled towards."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from gcu_zoo.convert.calibration import stored_batches
from gcu_zoo.convert.conversion import Conversion, fit_to_original, undisturbed, working_copy
from gcu_zoo.convert.distillation import Teacher
from gcu_zoo.models.registry import native_calls
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.trace import Call
from gcu_zoo.training.network import ModelConfig, activation_choice, create_network


@dataclass
class Original:
    network: nn.Module
    config: ModelConfig  # that builds it

    @classmethod
    def restored(cls, saved: dict[str, Any], config: ModelConfig) -> "Original":
        """From what `saved` gave, and the run's own `model` section."""
        config = {**config, **saved["activations"]}
        with torch.random.fork_rng([]):
            network = create_network(config)
        network.load_state_dict(saved["state_dict"])
        return cls(network, config)

    def saved(self) -> dict[str, Any]:
        """For a checkpoint, so that a distillation resumes without its source."""
        return {"activations": activation_choice(self.config), "state_dict": self.network.state_dict()}

    @cached_property
    def calls(self) -> list[Call]:
        return native_calls(self.network, self.config["image_size"])

    def convert(self, network: nn.Module, batches: Iterable[Tensor]) -> Conversion:
        """Fit `network`, which holds these weights and the new activations, on normalised images."""
        device = placement(network)[0]
        with undisturbed(network), stored_batches(batches, network) as (fitting, held_out):
            converted, original = working_copy(network), working_copy(self.network).to(device)
            conversion = fit_to_original(converted, original, self.calls, fitting, held_out)
        network.load_state_dict(converted.state_dict())
        return conversion

    def convert_on_rank_zero(self, network: nn.Module, batches: Iterable[Tensor], trainer: Trainer) -> None:
        """The ranks see different images, so the others take rank 0's result."""
        if trainer.is_global_zero:
            print(f"Converting the trained weights.\n\n{self.convert(network, batches)}\n", flush=True)
        if trainer.world_size > 1:
            state = {key: value.cpu() for key, value in network.state_dict().items()}
            network.load_state_dict(trainer.strategy.broadcast(state))

    def teacher_of(self, network: nn.Module) -> Teacher:
        return Teacher(working_copy(self.network).to(*placement(network)), self.calls, network)
