"""timm's backbones, as `timm/<name>`. timm takes seconds to import, so only this file does, on first use."""

from typing import Any

from torch import nn

from gcu_zoo.errors import InputError, unknown_name

PREFIX = "timm/"


def timm_names() -> list[str]:
    import timm

    return [PREFIX + name for name in timm.list_models()]


def checked_name(arch: str) -> str:
    """`timm/<architecture>` or `timm/<architecture>.<tag>`, as timm spells it."""
    import timm

    known = {name.lower(): name for name in (*timm.list_models(), *timm.list_pretrained())}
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
        model = timm.create_model(name, **arguments)
    except Exception as error:
        if not pretrained:
            raise
        # If it builds without its weights, they are the cause.
        timm.create_model(name, **{**arguments, "pretrained": False})
        raise InputError(f"its pretrained weights could not be downloaded or loaded: {error}") from error
    if isinstance(size := arguments.get("img_size"), int):
        model.pretrained_cfg["input_size"] = (3, size, size)
    return model
