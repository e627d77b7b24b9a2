"""The network that a config's `model` section describes, with the weights it starts from."""

import warnings
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor, nn

from gcu_zoo import zoo
from gcu_zoo.activations.registry import activation_name
from gcu_zoo.errors import InputError
from gcu_zoo.models import create_model
from gcu_zoo.models.gradients import explosion_warning, initial_gradients
from gcu_zoo.models.registry import input_normalisation, model_name, swap_at_native_size
from gcu_zoo.models.replace import Request
from gcu_zoo.models.selection import parse_sites
from gcu_zoo.models.stand_in import stand_in
from gcu_zoo.models.trace import native_size

Settings = Mapping[str, Any]
UNTOUCHED: Settings = {
    "conv_activation": "native",
    "dense_activation": "native",
    "activation_args": {},
    "sites": None,
}


@lru_cache(maxsize=1)
def starting_weights(source: str) -> "zoo.Weights":
    return zoo.read_weights(source)


def activation_choice(settings: Settings) -> dict[str, Any]:
    """The keys that say which activation goes where, each in its one spelling."""
    names = {key: activation_name(settings.get(key)) for key in ("conv_activation", "dense_activation")}
    if set(names.values()) == {"native"}:
        return dict(UNTOUCHED)
    arguments = dict(settings.get("activation_args") or {})
    return {**names, "activation_args": arguments, "sites": parse_sites(settings.get("sites"))}


def build_network(settings: Settings) -> tuple[nn.Module, Sequence[float], Sequence[float]]:
    """The network, and the mean and standard deviation to normalise its input by."""
    if not settings["weights"]:
        network = _create(settings, norm_scale=settings["norm_scale"], pretrained=settings["pretrained"])
        return network, *input_normalisation(network)
    weights = starting_weights(settings["weights"])
    if (arch := model_name(settings["arch"])) != weights.model_args["arch"]:
        raise InputError(f"model.weights holds a {weights.model_args['arch']}, and model.arch is {arch}.")
    network = _create(settings)
    state = dict(weights.state_dict)
    if activation_choice(settings) != activation_choice(weights.model_args):
        state = _after_swap(weights, settings)
    fresh = network.state_dict()
    classes = settings["classes"]
    if settings["num_classes"] != len(weights.classes) or (classes and classes != list(weights.classes)):
        wider = _create({**settings, "num_classes": settings["num_classes"] + 1}).state_dict()
        state |= {key: value for key, value in fresh.items() if value.shape != wider[key].shape}
        warnings.warn("the classes differ from those of model.weights, so the head is new.", stacklevel=2)
    if activation_choice(settings) != activation_choice(weights.model_args):
        state = {key: state.get(key, value) for key, value in fresh.items()}  # learnable activations differ
    load_state(network, state, "model.weights")
    return network, weights.mean, weights.std


def warn_of_swap() -> None:
    warnings.warn(
        "these weights were trained with other activations: they lose their accuracy until trained again.",
        stacklevel=2,
    )


def load_state(network: nn.Module, state: Mapping[str, Tensor], origin: str) -> None:
    try:
        network.load_state_dict(state)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n")[1].split())[:300]
        raise InputError(f"{origin} doesn't fit this arch, arch_args and image_size. {cause}") from error


def fastest_memory_format(
    network: nn.Module, num_classes: int, image_size: int | None
) -> torch.memory_format:
    """Channels-last, unless the network can't run in it, as when it flattens with `view`."""
    twin = stand_in(network, lambda tensor: tensor).eval()
    side = image_size or native_size(network)
    for memory_format in torch.channels_last, torch.contiguous_format:
        twin.to(memory_format=memory_format)
        try:
            with torch.no_grad(), torch.random.fork_rng([]):
                logits = twin(torch.zeros(1, 3, side, side).contiguous(memory_format=memory_format))
        except RuntimeError:
            continue
        if (shape := getattr(logits, "shape", type(logits).__name__)) != (1, num_classes):
            raise InputError(
                f"the network must give a logit for each of {num_classes} classes; it gave {shape}."
            )
        return memory_format
    return torch.contiguous_format


def gradient_warning(network: nn.Module, settings: Settings, images: Tensor, labels: Tensor) -> str | None:
    """Compare the first gradients with those of the same network under its own activations."""
    if activation_choice(settings) == UNTOUCHED:
        return None
    with torch.random.fork_rng([]):
        untouched = _create({**settings, **UNTOUCHED})
    gradients = (initial_gradients(model, images, labels) for model in (network, untouched))
    warning = explosion_warning(*gradients)
    # Trained weights may rightly have small gradients.
    return None if warning and "vanish" in warning and settings["weights"] else warning


def _create(settings: Settings, norm_scale: float | str = 1.0, pretrained: bool = False) -> nn.Module:
    arch_args = settings.get("arch_args") or {}
    if reserved := arch_args.keys() & {
        *UNTOUCHED,
        "arch",
        "num_classes",
        "image_size",
        "norm_scale",
        "pretrained",
    }:
        raise InputError(f"{', '.join(sorted(reserved))} can't be set in model.arch_args.")
    return create_model(
        settings["arch"],
        num_classes=settings["num_classes"],
        image_size=settings["image_size"],
        norm_scale=norm_scale,
        pretrained=pretrained,
        **activation_choice(settings),
        **arch_args,
    )


def _after_swap(weights: "zoo.Weights", settings: Settings) -> dict[str, Tensor]:
    """The weights with `norm_scale` applied where the new activations call for it."""
    own = {**weights.model_args, "num_classes": len(weights.classes), "image_size": weights.image_size}
    trained = _create(own)
    trained.load_state_dict(weights.state_dict)
    choice = activation_choice(settings)
    if repr(trained) != repr(_create(own | choice)):  # `relu` for `native` may be the same network
        warn_of_swap()
    activations = {"conv": choice["conv_activation"], "dense": choice["dense_activation"]}
    request = Request.parse(activations, choice["activation_args"], choice["sites"], settings["norm_scale"])
    with warnings.catch_warnings(action="ignore"):
        swap_at_native_size(trained, request, weights.image_size)
    return trained.state_dict()
