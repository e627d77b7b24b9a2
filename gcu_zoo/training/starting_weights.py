"""The network that a run starts with: new, or holding the weights that `model.weights` names."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo.activations.registry import NATIVE
from gcu_zoo.errors import InputError
from gcu_zoo.models import timm_models
from gcu_zoo.models.registry import input_normalisation, model_name, replace_at_native_size
from gcu_zoo.replace.norm_scale import parse_norm_scale
from gcu_zoo.replace.replace import Request
from gcu_zoo.training.network import UNTOUCHED, ModelConfig, activation_choice, create_network, head_keys
from gcu_zoo.training.original import Original
from gcu_zoo.zoo import Weights, read_weights
from gcu_zoo.zoo.base_model import BaseModel
from gcu_zoo.zoo.loading import as_starting_point

_KINDS = "conv_activation", "dense_activation"


@lru_cache(maxsize=1)
def starting_weights(source: str) -> Weights:
    return read_weights(source)


@dataclass(frozen=True)
class Start:
    network: nn.Module
    mean: Sequence[float]  # Its input is normalised by these two.
    std: Sequence[float]
    origin: Any  # This has a checkpoint's `base_model` and `started_from`, where it has them.
    original: Original | None = None  # It is set where the weights are yet to be converted.


def default_match(config: ModelConfig) -> bool:
    """What `model.match` is where it is unset: true if trained weights get other activations."""
    if not (trained_with := _trained_activations(config)):
        return False
    trained, swapped = {**config, **trained_with}, {**config, "match": trained_with["match"]}
    if activation_choice(swapped) == trained_with or _same_network(swapped, trained):
        return trained_with["match"]
    undone = {key: NATIVE for key in _KINDS if activation_choice(config)[key] == NATIVE != trained_with[key]}
    if undone and not _same_network(trained, trained | undone):
        raise InputError(
            "these weights were trained with other activations, and native ones can't be matched to those."
            " Name the activation, such as relu. Or set model.match to false, and lose what they have learnt."
        )
    if parse_norm_scale(config["norm_scale"]) not in (None, 1):
        raise InputError(
            "trained weights are matched to another activation, which leaves no use for model.norm_scale."
            " Leave it out. Or set model.match to false, and lose what they have learnt."
        )
    return True


def _same_network(config: ModelConfig, other: ModelConfig) -> bool:
    """`relu` for `native` may be the same network."""
    with torch.random.fork_rng([]), warnings.catch_warnings(action="ignore"):
        return repr(create_network(config)) == repr(create_network(other))


def starting_network(config: ModelConfig) -> Start:
    trained_with = _trained_activations(config)
    if not config["match"] or trained_with in (None, activation_choice(config)):
        return _plain_start(config)
    assert trained_with
    own = {**config, **trained_with}
    start = _plain_start(own)
    with torch.random.fork_rng([]):
        network = create_network(config)
    if repr(network) == repr(start.network):  # `relu` for `native` may be the same network.
        return start
    trained = start.network.state_dict()
    fitting = {
        k: v for k, v in network.state_dict().items() if k not in trained or trained[k].shape != v.shape
    }
    network.load_state_dict(trained | fitting, strict=False)  # The activations' own tensors differ.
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
    if not (config["weights"] or config["pretrained"]):
        network = create_network(config, norm_scale=config["norm_scale"])
        return Start(network, *input_normalisation(network), {})
    if not config["weights"]:
        network = create_network({**config, **UNTOUCHED}, pretrained=True)
        _swap_activations(network, config, config["image_size"])
        return Start(
            network, *input_normalisation(network), _origin(BaseModel.of(model_name(config["arch"])))
        )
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
        state = {key: state.get(key, value) for key, value in fresh.items()}  # Learnable activations differ.
    load_state(network, state, "model.weights")
    origin = _origin(weights.base_model, as_starting_point(weights, config["weights"]))
    return Start(network, weights.mean, weights.std, origin)


def _origin(base_model: BaseModel | None, started_from: object = None) -> dict[str, Any]:
    entries = {"base_model": base_model and asdict(base_model), "started_from": started_from}
    return {key: entry for key, entry in entries.items() if entry}


def load_state(network: nn.Module, state: Mapping[str, Tensor], origin: str) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n")[1].split())[:300]
        raise InputError(f"{origin} doesn't fit this arch, arch_args and image_size. {cause}") from error


def warn_of_other_activations() -> None:
    warnings.warn(
        "these weights were trained with other activations: they lose their accuracy until trained again."
        " `fit` converts them unless model.match is false, and so does `gcu-zoo convert`.",
        stacklevel=2,
    )


def _after_replacement(weights: Weights, config: ModelConfig) -> dict[str, Tensor]:
    """The weights with `norm_scale` applied where the new activations call for it."""
    own = {**weights.model_args, "num_classes": len(weights.classes), "image_size": weights.image_size}
    trained = create_network(own)
    trained.load_state_dict(weights.state_dict)
    if repr(trained) != repr(create_network(own | activation_choice(config))):  # `relu` may be `native`.
        warn_of_other_activations()
    with warnings.catch_warnings(action="ignore"):
        _swap_activations(trained, config, weights.image_size)
    return trained.state_dict()


def _swap_activations(trained: nn.Module, config: ModelConfig, image_size: int | None) -> None:
    """Without converting. To turn `model.match` off is to ask for `norm_scale` on trained weights."""
    choice = activation_choice(config)
    activations = {"conv": choice["conv_activation"], "dense": choice["dense_activation"]}
    request = Request.parse(activations, choice["activation_args"], choice["sites"], config["norm_scale"])
    replace_at_native_size(trained, request, image_size, pretrained=True, may_rescale_trained=True)
