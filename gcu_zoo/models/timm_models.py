"""timm's backbones, as `timm/<name>`. timm takes seconds to import, so that happens on first use."""

from typing import Any

from torch import nn

from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.process_state import private_randomness

PREFIX = "timm/"
REGISTERED_PREFIX = "gcu_"  # The shipped models have this prefix in timm's registry.
_RESIZED_FROM = "_gcu_zoo_resized_from"


def timm_names() -> list[str]:
    import timm

    return [PREFIX + name for name in timm.list_models(exclude_filters=f"{REGISTERED_PREFIX}*")]


def checked_name(arch: str) -> str:
    """`timm/<architecture>` or `timm/<architecture>.<tag>`, as timm spells it."""
    import timm

    names = *timm.list_models(), *timm.list_pretrained()
    known = {name.lower(): name for name in names if not name.startswith(REGISTERED_PREFIX)}
    name = arch.removeprefix(PREFIX)
    if name not in known:
        tags = [tagged for tagged in known.values() if tagged.startswith(name.partition(".")[0] + ".")]
        raise unknown_name("architecture", arch, [PREFIX + tagged for tagged in tags] or timm_names())
    return PREFIX + known[name]


def build(
    arch: str, num_classes: int, image_size: int | None, pretrained: bool, arch_args: dict[str, Any]
) -> nn.Module:
    import timm

    name = arch.removeprefix(PREFIX)
    config = timm.models.get_pretrained_cfg(name)
    if pretrained and not (config and config.has_weights):
        raise InputError("timm has no pretrained weights for it.")
    arguments = {"num_classes": num_classes, "pretrained": pretrained, **arch_args}
    if image_size and config and config.fixed_input_size:
        arguments.setdefault("img_size", image_size)
    try:
        model: Any = timm.create_model(name, **arguments)
    except Exception as error:
        if not pretrained:
            raise
        # If it builds without its weights, they are the cause.
        timm.create_model(name, **{**arguments, "pretrained": False})
        raise InputError(f"its pretrained weights could not be downloaded or loaded: {error}") from error
    if isinstance(size := arguments.get("img_size"), int):
        if size < min(model.pretrained_cfg["input_size"][-1], 128):  # Above that, no map shrinks to 1×1.
            native = {key: value for key, value in arch_args.items() if key != "img_size"}
            setattr(model, _RESIZED_FROM, (name, native))
        model.pretrained_cfg["input_size"] = (3, size, size)
    return model


def pretrained_size(arch: str) -> int:
    """The side of the images that timm's weights were trained on."""
    return pretrained_config(arch).input_size[-1]


def pretrained_framing(arch: str) -> dict[str, Any]:
    """How timm frames an image to evaluate these weights, in the keys of the `data` section."""
    config = pretrained_config(arch)
    resize = {"squash": "squash", "border": "pad"}.get(config.crop_mode, "crop")
    return {"resize": resize, "crop_pct": config.crop_pct, "interpolation": config.interpolation}


def imagenet_ids(classes: list[str]) -> list[str] | None:
    """Each class's WordNet id, if these are ImageNet-1k's classes as `pretrained_classes` names them."""
    if len(classes) != 1000:
        return None
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    return list(info.label_names()) if classes == info.label_descriptions() else None


def pretrained_classes(arch: str) -> list[str]:
    """The names of the classes that timm's weights tell apart, or their numbers where timm has no names."""
    from timm.data import ImageNetInfo, infer_imagenet_subset

    config = pretrained_config(arch)
    if subset := infer_imagenet_subset(config.to_dict()):
        info = ImageNetInfo(subset)
        return [info.index_to_description(index) for index in range(config.num_classes)]
    if not config.num_classes:
        raise InputError(f"{arch} has no classes. Convert it from Python, with convert_activations.")
    return [str(index) for index in range(config.num_classes)]


def pretrained_config(arch: str) -> Any:
    """timm's `PretrainedCfg` of the weights that `pretrained` loads."""
    import timm

    config = timm.models.get_pretrained_cfg(arch.removeprefix(PREFIX))
    if not (config and config.has_weights):
        raise InputError(f"timm has no pretrained weights for {arch}.")
    return config


def at_native_size(model: nn.Module) -> nn.Module:
    """For a model that was built for smaller images than its own, a replica built for those. Else itself."""
    if not hasattr(model, _RESIZED_FROM):
        return model
    import timm

    name, arch_args = getattr(model, _RESIZED_FROM)
    with private_randomness():
        return timm.create_model(name, **arch_args)
