"""The trained network that a matched run starts from: what it is converted from, and distilled towards."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from lightning.pytorch import Trainer
from torch import Tensor, nn

from gcu_zoo.convert.batch_inputs import BatchReader
from gcu_zoo.convert.calibration import MIN_INPUTS, sampled
from gcu_zoo.convert.closeness import MAX_ERROR, shortfall, worst
from gcu_zoo.convert.conversion import Conversion, fit_to_original, undisturbed, working_copy
from gcu_zoo.convert.distillation import Teacher
from gcu_zoo.data.batches import TrainingBatches
from gcu_zoo.models.registry import native_calls
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.trace import Call
from gcu_zoo.training.network import ModelConfig, activation_choice, create_network


@dataclass
class Original:
    network: nn.Module
    config: ModelConfig  # This builds the original network.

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

    def convert(
        self,
        network: nn.Module,
        batches: Iterable[Tensor],
        *,
        least: int = MIN_INPUTS,
        is_shuffled: bool = True,
    ) -> Conversion:
        """Fit `network`, which holds these weights and the new activations, on normalised images."""
        with undisturbed(network):
            converted, original = working_copy(network), working_copy(self.network).to(placement(network)[0])
            with sampled(batches, BatchReader(original), least=least, is_shuffled=is_shuffled) as sample:
                conversion = fit_to_original(converted, original, self.calls, sample)
        network.load_state_dict(converted.state_dict())
        (ends,) = conversion.input_ranges.values()
        return replace(conversion, input_ranges={"normalised pixels": ends})

    def convert_on_rank_zero(self, network: nn.Module, batches: Iterable[Tensor], trainer: Trainer) -> None:
        """The ranks see different images, so the others take rank 0's result.

        Here the conversion is only where training starts, and the run's figures are measured afterwards. So
        neither few images nor a large error is refused.
        """
        if trainer.is_global_zero:
            print("Converting the trained weights.\n", flush=True)
            is_shuffled = isinstance(trainer.train_dataloader, TrainingBatches)
            conversion = self.convert(network, batches, least=2, is_shuffled=is_shuffled)
            if conversion.calibration_inputs + conversion.held_out_inputs < MIN_INPUTS:
                print("The images are too few to tell how close the result is to the original.\n", flush=True)
            else:
                print(f"{conversion}\n", flush=True)
                if shortfall(worst(conversion.outputs), MAX_ERROR):
                    warnings.warn(
                        "converting lost much of the pretraining. Fewer model.sites would keep more.",
                        stacklevel=1,
                    )
        if trainer.world_size > 1:
            state = {key: value.cpu() for key, value in network.state_dict().items()}
            network.load_state_dict(trainer.strategy.broadcast(state))

    def teacher_of(self, network: nn.Module) -> Teacher:
        return Teacher(working_copy(self.network).to(*placement(network)), self.calls, network)
