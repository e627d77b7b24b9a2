"""The network that a run starts with: new, or holding the weights that `model.weights` names."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import torch
from torch import Tensor, nn

from gcu_zoo.errors import InputError
from gcu_zoo.models import timm_models
from gcu_zoo.models.registry import input_normalisation, model_name, replace_at_native_size
from gcu_zoo.replace.replace import Request
from gcu_zoo.training.network import UNTOUCHED, ModelConfig, activation_choice, create_network, head_keys
from gcu_zoo.training.original import Original
from gcu_zoo.zoo import Weights, read_weights
from gcu_zoo.zoo.base_model import BaseModel


@lru_cache(maxsize=1)
def starting_weights(source: str) -> Weights:
    return read_weights(source)


@dataclass(frozen=True)
class Start:
    network: nn.Module
    mean: Sequence[float]  # to normalise its input by
    std: Sequence[float]
    original: Original | None = None  # set where the weights are yet to be converted
    base_model: BaseModel | None = None


def starting_network(config: ModelConfig) -> Start:
    trained_with = _trained_activations(config)
    if not config["match"] or trained_with in (None, activation_choice(config)):
        return _plain_start(config)
    assert trained_with
    own = {**config, **trained_with}
    start = _plain_start(own)
    with torch.random.fork_rng([]):
        network = create_network(config)
    if repr(network) == repr(start.network):  # `relu` for `native` may be the same network
        return start
    trained = start.network.state_dict()
    fitting = {
        k: v for k, v in network.state_dict().items() if k not in trained or trained[k].shape != v.shape
    }
    network.load_state_dict(trained | fitting, strict=False)  # the activations' own tensors differ
    return replace(start, network=network, original=Original(start.network, own))


def trained_classes(config: ModelConfig) -> list[str]:
    """The classes of the weights that a run starts from."""
    if config["weights"]:
        return starting_weights(config["weights"]).classes
    if config["pretrained"] and (arch := model_name(config["arch"])).startswith(timm_models.PREFIX):
        return timm_models.pretrained_classes(arch)
    raise InputError(
        "model.distil needs trained weights: model.weights, or a timm model with model.pretrained."
    )


def _trained_activations(config: ModelConfig) -> ModelConfig | None:
    if config["weights"]:
        return activation_choice(starting_weights(config["weights"]).model_args)
    return UNTOUCHED if config["pretrained"] else None


def _plain_start(config: ModelConfig) -> Start:
    if not config["weights"]:
        network = create_network(config, norm_scale=config["norm_scale"], pretrained=config["pretrained"])
        base_model = BaseModel.of(model_name(config["arch"])) if config["pretrained"] else None
        return Start(network, *input_normalisation(network), base_model=base_model)
    weights = starting_weights(config["weights"])
    if (arch := model_name(config["arch"])) != weights.model_args["arch"]:
        raise InputError(f"model.weights holds a {weights.model_args['arch']}, and model.arch is {arch}.")
    network = create_network(config)
    replaced = activation_choice(config) != activation_choice(weights.model_args)
    state = _after_replacement(weights, config) if replaced else dict(weights.state_dict)
    fresh, classes = network.state_dict(), config["classes"]
    if config["num_classes"] != len(weights.classes) or (classes and classes != list(weights.classes)):
        state |= {key: fresh[key] for key in head_keys(network, config)}
        warnings.warn("the classes differ from those of model.weights, so the head is new.", stacklevel=2)
    if replaced:
        state = {key: state.get(key, value) for key, value in fresh.items()}  # learnable activations differ
    load_state(network, state, "model.weights")
    return Start(network, weights.mean, weights.std, base_model=weights.base_model)


def load_state(network: nn.Module, state: Mapping[str, Tensor], origin: str) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n")[1].split())[:300]
        raise InputError(f"{origin} doesn't fit this arch, arch_args and image_size. {cause}") from error


def warn_of_other_activations() -> None:
    warnings.warn(
        "these weights were trained with other activations: they lose their accuracy until trained again."
        " `fit` with model.match converts them, and so does `gcu-zoo convert`.",
        stacklevel=2,
    )


def _after_replacement(weights: Weights, config: ModelConfig) -> dict[str, Tensor]:
    """The weights with `norm_scale` applied where the new activations call for it."""
    own = {**weights.model_args, "num_classes": len(weights.classes), "image_size": weights.image_size}
    trained = create_network(own)
    trained.load_state_dict(weights.state_dict)
    choice = activation_choice(config)
    if repr(trained) != repr(create_network(own | choice)):  # `relu` for `native` may be the same network
        warn_of_other_activations()
    activations = {"conv": choice["conv_activation"], "dense": choice["dense_activation"]}
    request = Request.parse(activations, choice["activation_args"], choice["sites"], config["norm_scale"])
    with warnings.catch_warnings(action="ignore"):
        replace_at_native_size(trained, request, weights.image_size)
    return trained.state_dict()
