"""The shipped models in timm's registry, as `gcu_<arch>.<tag>`."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from gcu_zoo.data.preprocess import Preprocess
from gcu_zoo.errors import InputError, unknown_name
from gcu_zoo.models.building import BuiltInNetwork
from gcu_zoo.models.timm_models import PREFIX, REGISTERED_PREFIX
from gcu_zoo.zoo import loading
from gcu_zoo.zoo.catalogue import family, shipped_for, untrained
from gcu_zoo.zoo.loaded_model import labelled, replace_head, timm_config
from gcu_zoo.zoo.loading import build_model, class_names, list_pretrained, read_shipped, shipped_config
from gcu_zoo.zoo.weight_format import WEIGHTS_FILE

default_cfgs: dict[str, Any] = {}  # timm looks this name up in the module of a function that it registers.


def register_with_timm() -> None:
    """Add the shipped models to timm, for `timm.create_model` and the libraries that call it.

    `efficientnet_b0.gcu_in1k` becomes `gcu_efficientnet_b0.gcu_in1k`. Without a tag, a name means the
    architecture's default weights with GCU. Calling this again does nothing.
    """
    from timm.models import generate_default_cfgs, is_model, register_model

    for arch in sorted({family(name) for name in list_pretrained()}):
        if not is_model(REGISTERED_PREFIX + arch):
            configs: dict[str, Any] = {
                REGISTERED_PREFIX + name: _listed_config(name) for name in shipped_for(arch)
            }
            default_cfgs.update(generate_default_cfgs(configs))
            register_model(_entry_point(arch))


def _listed_config(name: str) -> dict[str, Any]:
    config = shipped_config(name)
    return timm_config(Preprocess(**config["preprocessing"]), config["classes"]) | {
        # With a file, timm lists it as pretrained.
        "file": str(loading.SHIPPED_FOLDER / name / WEIGHTS_FILE),
        "license": config.get("license") or config.get("base_model", {}).get("license"),
    }


def _entry_point(arch: str) -> Callable[..., nn.Module]:
    def create(pretrained: bool = False, pretrained_cfg: Any = None, **arguments: Any) -> nn.Module:
        return _create(_chosen_name(arch, pretrained_cfg), pretrained, **arguments)

    create.__name__ = REGISTERED_PREFIX + arch
    return create


def _chosen_name(arch: str, config: Any) -> str:
    """timm passes the tag as `pretrained_cfg`, unless the user gave a whole config there."""
    tag = config.get("tag") if isinstance(config, dict) else getattr(config, "tag", config)
    names = shipped_for(arch)
    if tag and f"{arch}.{tag}" not in names:
        raise unknown_name(f"tag of {REGISTERED_PREFIX}{arch}", tag, [n.partition(".")[2] for n in names])
    return f"{arch}.{tag}" if tag else names[0]


def _create(
    name: str,
    pretrained: bool,
    *,
    num_classes: int | None = None,
    global_pool: str | None = None,
    in_chans: int = 3,
    features_only: bool = False,
    out_indices: Any = None,
    pretrained_cfg_overlay: dict[str, Any] | None = None,
    cache_dir: Any = None,
    device: Any = None,
    dtype: torch.dtype | None = None,
    **arch_args: Any,
) -> nn.Module:
    config, overlay = shipped_config(name), pretrained_cfg_overlay or {}
    if any(overlay.get(key) for key in ("file", "url", "hf_hub_id", "state_dict")):
        raise InputError(f"{name} loads only its shipped weights. For others, give checkpoint_path.")
    if not config["model"]["arch"].startswith(PREFIX):
        if global_pool is not None:
            raise InputError(f"{name} takes no global_pool. Its forward_features gives the unpooled map.")
        # timm's training script passes its rates of dropout even where they are 0.
        arch_args = {key: value for key, value in arch_args.items() if value or not key.startswith("drop_")}
    classes = class_names(config["classes"], num_classes)
    device = device or torch.empty(0).device
    # Clients look at a model on the meta device first, and matching needs values.
    with torch.device("cpu"):
        model: Any
        if pretrained:
            model = build_model(read_shipped(name, cache_dir), name, arch_args=arch_args)
        else:
            model = untrained(name, **arch_args)
            labelled(model, Preprocess(**config["preprocessing"]), config["classes"], name)
        replace_head(model, len(config["classes"]), len(classes), global_pool)
        _take_channels(model, in_chans)
    about = model.pretrained_cfg | timm_config(model.preprocess, classes)
    about["input_size"] = (in_chans, *about["input_size"][1:])
    about |= {"architecture": REGISTERED_PREFIX + family(name), "tag": name.partition(".")[2], **overlay}
    kept = {"preprocess": model.preprocess, "native_image_size": model.native_image_size}
    if features_only:
        model = _feature_network(model, out_indices)
    vars(model).update(kept, classes=classes, pretrained_cfg=about, default_cfg=about)
    return model.to(device, dtype).train()


def _take_channels(model: nn.Module, in_chans: int) -> None:
    """As timm does it: the first kernels are summed for one channel, and repeated for more than three."""
    from timm.models import adapt_input_conv

    if not isinstance(in_chans, int) or in_chans < 1:
        raise InputError(f"in_chans must be a positive whole number, not {in_chans!r}.")
    if in_chans != 3:
        first = next(layer for layer in model.modules() if isinstance(layer, nn.Conv2d))
        first.weight = nn.Parameter(adapt_input_conv(in_chans, first.weight.detach()))
        first.in_channels = in_chans


def _feature_network(model: Any, out_indices: Any) -> nn.Module:
    """Cut from the whole network, so that its sites are those that the weights were trained with."""
    from timm.models import FeatureListNet

    from gcu_zoo.compat.timm_internals import FeatureGetterNet

    count = len(model.feature_info)
    indices = range(count) if out_indices is None else out_indices
    indices = tuple(range(-indices, 0) if isinstance(indices, int) else indices)
    if not indices or not all(-count <= index < count for index in indices):
        raise InputError(f"out_indices must be among this network's stages, 0 to {count - 1}, not {indices}.")
    indices = tuple(index % count for index in indices)
    if isinstance(model, BuiltInNetwork):
        return FeatureListNet(model, indices, flatten_sequential=True)
    return FeatureGetterNet(model, indices)
