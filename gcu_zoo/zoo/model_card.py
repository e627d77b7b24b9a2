"""The README.md of a published model, and its figures in words."""

import re
from collections.abc import Mapping
from typing import Any

import yaml

from gcu_zoo.activations.registry import NATIVE
from gcu_zoo.flags import leaves
from gcu_zoo.tables import markdown_table, markdown_text
from gcu_zoo.zoo.weight_format import LIBRARY

_CLASSES_SHOWN = 100
_CREDITS = {
    "folder": "a folder of images",
    "unlabelled": "a folder of unlabelled images",
    "digits": "scikit-learn's copy of the UCI handwritten digits, by E. Alpaydin and C. Kaynak",
    "cifar10": "CIFAR-10, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton",
    "cifar100": "CIFAR-100, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton",
    "imagenette": "Imagenette, by Jeremy Howard, a subset of ImageNet (Deng et al., 2009)",
}
# The Hub refuses a card with a licence that is not on its list. Any other is named under `license_name`.
_HUB_LICENSES = re.compile(
    r"unknown|other|mit|isc|unlicense|apache-2\.0|bsd-[23]-clause|mpl-2\.0|[al]?gpl-3\.0|gpl-2\.0"
    r"|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0"
)
_MATCHED = (
    " A matched activation is c·f(a·z + b) + d, with constants for each channel that make it follow the"
    " activation that it replaced."
)
IMAGENET_CLASSES = "imagenet_classes"
"""The `dataset` of figures from any photos of ImageNet's classes, which need not be its validation set."""


def model_card(config: dict[str, Any], address: str | None) -> str:
    """`config` is config.json's content. `address` loads the model, and is None for a folder."""
    model, recipe, classes = config["model"], config["recipe"], config["classes"]
    dataset = recipe.get("data", {}).get("dataset", "folder")
    conv, dense = (markdown_text(model[key] or NATIVE) for key in ("conv_activation", "dense_activation"))
    if model.get("match"):
        conv, dense = (name if name == NATIVE else f"matched {name}" for name in (conv, dense))
    sites = (
        ""
        if model["sites"] is None
        else f" Only these sites are replaced: {markdown_text(', '.join(model['sites']))}."
        " The others keep the architecture's own activation."
    )
    more = (
        f", and {len(classes) - _CLASSES_SHOWN} more in config.json" if len(classes) > _CLASSES_SHOWN else ""
    )
    images = _CREDITS.get(dataset, markdown_text(dataset))
    keys = *leaves(model, "model."), *leaves(recipe)
    sections = [
        f"---\n{yaml.safe_dump(_front_matter(config))}---",
        f"# {markdown_text(model['arch'])} with {conv} activations",
        f"An image classifier {_origin(recipe)} with gcu-zoo on {images}."
        f" The activation is {conv} after the convolutions and {dense} in the dense head.{sites}"
        + _MATCHED
        * bool(model.get("match")),
        *_base_note(config),
        "## Results",
        _results(config),
        *_warnings(config),
        "## Use",
        _snippet(
            address, has_own_code=any(key.endswith("code_fingerprint") for key in recipe.get("run", {}))
        ),
        "## Classes",
        f"In the order of the outputs: {markdown_text(', '.join(classes[:_CLASSES_SHOWN]))}{more}.",
        "## Recipe",
        markdown_table(["key", "value"], (row for row in keys if row[1] is not None)),
        "## Files",
        _files(config),
    ]
    return "\n\n".join(sections) + "\n"


def _front_matter(config: dict[str, Any]) -> dict[str, Any]:
    header = {"library_name": LIBRARY, "pipeline_tag": "image-classification", "tags": ["pytorch", LIBRARY]}
    base, parent = config.get("base_model", {}), config["recipe"].get("started_from", {})
    # The Hub takes only one of its own repositories as a base.
    start = parent.get("name") or config["recipe"].get("model", {}).get("weights") or ""
    if start.startswith("hf-hub:"):
        header["base_model"] = start.removeprefix("hf-hub:").partition("@")[0].rstrip("/")
    elif base:
        header["base_model"] = base["name"]
    name = (config.get("license") or parent.get("license") or base.get("license") or "unknown").lower()
    if _HUB_LICENSES.fullmatch(name):
        return header | {"license": name}
    return header | {"license": "other", "license_name": re.sub(r"[^a-z0-9.]+", "-", name)}


def _base_note(config: dict[str, Any]) -> list[str]:
    bases = []
    for base in filter(None, (config["recipe"].get("started_from"), config.get("base_model"))):
        licence = f"is {markdown_text(base['license'])}" if base["license"] else "isn't stated"
        bases.append(f"{markdown_text(base['name'] or 'another model')}, whose licence {licence}")
    return [f"It started from the weights of {', and which started from '.join(bases)}."] if bases else []


def _warnings(config: dict[str, Any]) -> list[str]:
    listed = "\n".join(f"- {markdown_text(warning)}" for warning in config.get("warnings", []))
    return ["## Warnings", "Its training run warned:", listed] if listed else []


def _files(config: dict[str, Any]) -> str:
    if "differences" not in config:
        return (
            f"`model.safetensors` is in {config['dtype']}, with SHA-256 `{config['sha256']}`."
            " `config.json` has all that rebuilds the model."
        )
    return (
        f"`model.safetensors`, with SHA-256 `{config['sha256']}`, holds only the differences from"
        f" {markdown_text(config['base_model']['name'])}, with those of matrices and kernels in int8."
        " Loading gets that model through timm, which downloads it once, and checks it against the hash in"
        " `config.json`."
    )


def _origin(recipe: dict[str, Any]) -> str:
    if "conversion" in recipe:
        source = recipe["conversion"].get("source")
        return f"converted from {markdown_text(source)}" if source else "converted"
    return "converted and distilled" if recipe.get("model", {}).get("distil") else "trained"


def _results(config: dict[str, Any]) -> str:
    metrics = config["metrics"]
    shown = {
        "split": "",
        "samples": ",",
        "accuracy": ".2%",
        "original_accuracy": ".2%",
        "agreement": ".2%",
        "balanced_accuracy": ".2%",
        "loss": ".4f",
    }
    cells = {
        key.replace("_", " "): format(metrics[key], spec)
        for key, spec in shown.items()
        if metrics.get(key) is not None
    }
    note = "One run, scored after its last epoch"
    scored_as, dtype = metrics.get("scored_as"), config["dtype"]
    if metrics.get("dataset") == IMAGENET_CLASSES:
        note = (
            "Accuracy is top-1 on photos of ImageNet's classes, which the original may have been trained on,"
            " so read it only beside the original's. Agreement is the share of photos with the original's top"
            " class. Both are from fp32 on a CPU"
        )
    if "accuracy" not in metrics and "agreement" in metrics:
        note = "Agreement is the share of images with the original's top class. It is no accuracy"
    elif scored_as and scored_as in (("float16", "int8") if config.get("widened") else (dtype,)):
        note += ", with these very weights. `gcu-zoo verify` scores them again"
    elif dtype != "float32" or config.get("widened"):
        note += ", before the weights were rounded. `gcu-zoo publish --rescore` scores them as they are"
    precision = config["recipe"].get("trainer", {}).get("precision", "32-true")
    if precision != "32-true" and "scored_as" not in metrics:
        note += f". The run scored in {markdown_text(precision)}, so fp32 may differ on a few images"
    return f"{markdown_table(list(cells), [list(cells.values())])}\n\n{note}."


def _snippet(address: str | None, has_own_code: bool) -> str:
    lines = [
        "from PIL import Image",
        "",
        "from gcu_zoo import load_pretrained",
        "",
        f"model = load_pretrained({address!r})" if address else 'model = load_pretrained(".")  # this folder',
        'image = Image.new("RGB", (224, 224), "grey")  # or Image.open("photo.jpg")',
        "logits = model(model.preprocess(image).unsqueeze(0))",
        "print(model.classes[logits.argmax()])",
    ]
    note = (
        "This model was trained with its author's own code, which is not published here. If that registers"
        " its activation or network, import it first, or give it to a command with `--import`.\n\n"
    )
    return note * has_own_code + "\n".join(["```python", *lines, "```"])


def accuracy_text(metrics: Mapping[str, Any]) -> str:
    """An accuracy is never shown without the original's, where there is one."""
    text = f"{metrics['accuracy']:.2%}"
    if "original_accuracy" in metrics:
        text += f" (the original {metrics['original_accuracy']:.2%}, agreement {metrics['agreement']:.2%})"
    return text


def summary(metrics: Mapping[str, Any]) -> str:
    if metrics["dataset"] == IMAGENET_CLASSES:
        parts = [f"{accuracy_text(metrics)} top-1 on {metrics['samples']:,} scoring photos"]
    else:
        parts = [f"{accuracy_text(metrics)} {metrics['split']} accuracy on {metrics['dataset']}"]
    for key in ("parameters", "epochs"):
        if key in metrics:
            parts.append(f"{metrics[key]:,} {key.removesuffix('s') if metrics[key] == 1 else key}")
    return ", ".join(parts)
