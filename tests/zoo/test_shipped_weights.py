import hashlib
import json
from pathlib import Path

import pytest
import torch
import yaml
from image_folders import picture
from shipped_models import load_or_skip

from gcu_zoo import list_pretrained
from gcu_zoo.models.timm_models import imagenet_ids, pretrained_framing
from gcu_zoo.runs.setting import OPTIONAL_KEYS
from gcu_zoo.shipped_configs import shipped_configs
from gcu_zoo.zoo import catalogue, loading
from gcu_zoo.zoo.loading import shipped_config

ROOT = Path(__file__).parents[2]
# A name's weights never change: add to this file, and edit none of its entries.
RELEASED = json.loads((ROOT / "tests/samples/shipped_weights.json").read_text())
# These need their base model from the Hub.
DIFFERENCES = [name for name in RELEASED if "differences" in shipped_config(name)]
TRAINED = [name for name in RELEASED if name not in DIFFERENCES]


def test_every_shipped_name_is_on_record():
    assert list_pretrained() == sorted(RELEASED)


def test_the_weights_fit_in_25_mb():
    assert sum(file.stat().st_size for file in loading.SHIPPED_FOLDER.glob("*/*")) < 25e6
    for name in RELEASED:
        assert sum(file.stat().st_size for file in (loading.SHIPPED_FOLDER / name).iterdir()) < 6e6


@pytest.mark.parametrize("name", RELEASED)
def test_a_name_keeps_its_weights(name):
    content = (loading.SHIPPED_FOLDER / name / "model.safetensors").read_bytes()
    assert hashlib.sha256(content).hexdigest() == RELEASED[name]["sha256"]


@pytest.mark.parametrize(
    "name", [*TRAINED, *(pytest.param(name, marks=pytest.mark.slow) for name in DIFFERENCES)]
)
def test_a_name_keeps_its_first_ten_logits(name):
    model = load_or_skip(name)
    with torch.no_grad():
        logits = model(model.preprocess(picture("cat"))[None])[0]
    assert logits[:10].tolist() == pytest.approx(RELEASED[name]["logits"], abs=5e-3)


@pytest.mark.parametrize("name", RELEASED)
def test_the_listed_accuracy_is_the_files_wherever_it_is_shown(name, cli):
    config = shipped_config(name)
    metrics = config["metrics"]
    assert metrics["scored_as"] == config["dtype"] == ("int8" if name in DIFFERENCES else "float16")
    figures = [
        f"{metrics[key]:.2%}" for key in ("accuracy", "original_accuracy", "agreement") if key in metrics
    ]
    for text in cli("list", "weights").out, (ROOT / "docs/results/weights.md").read_text(encoding="utf-8"):
        assert any(all(part in line for part in (name, *figures)) for line in text.splitlines())


def test_the_list_counts_epochs_in_plain_english(cli):
    listed = cli("list", "weights").out
    assert "parameters, 1 epoch\n" in listed and "parameters, 25 epochs\n" in listed


@pytest.mark.parametrize("name", RELEASED)
def test_a_card_names_its_licence_and_a_backbone_follows_its_base(name):
    config, card = (
        shipped_config(name),
        (loading.SHIPPED_FOLDER / name / "README.md").read_text(encoding="utf-8"),
    )
    header = yaml.safe_load(card.split("---\n")[1])
    assert header["license"] != "unknown"
    if name in DIFFERENCES:
        assert header["base_model"] == config["base_model"]["name"] and imagenet_ids(config["classes"])
        assert config["preprocessing"].get("crop_pct") == pretrained_framing(header["base_model"])["crop_pct"]


@pytest.mark.parametrize("name", [name for name in TRAINED if ".gcu_" in name])
def test_a_gcu_model_has_a_relu_twin(name):
    ours, twin = shipped_config(name), shipped_config(name.replace(".gcu_", ".relu_"))
    assert (ours["model"]["conv_activation"], twin["model"]["conv_activation"]) == ("gcu", "relu")
    for section in "data", "trainer":
        assert ours["recipe"][section] == twin["recipe"][section]
    assert ours["recipe"]["run"]["data_fingerprint"] == twin["recipe"]["run"]["data_fingerprint"]


@pytest.mark.parametrize("name", RELEASED)
def test_a_shipped_config_has_the_recipe(name):
    shipped = shipped_config(name)
    config = "paper/cifar10" if name.startswith("compact_cnn") else f"zoo/{name.replace('.', '_')}"
    wanted = yaml.safe_load(shipped_configs()[config].read_text(encoding="utf-8"))
    trained = shipped["recipe"] | {"model": shipped["model"] | shipped["recipe"]["model"]}
    assert wanted.pop("seed_everything") == trained["run"]["seed"]
    del wanted["model"]["conv_activation"]  # paper/cifar10 serves both twins
    for section, keys in wanted.items():
        for key, value in keys.items():
            used = trained[section].get(key, OPTIONAL_KEYS.get(f"{section}.{key}"))  # unlisted if it is off
            assert used == (float(value) if type(used) is float else value), key  # PyYAML reads 1e-4 as text


def test_a_name_without_a_tag_keeps_its_weights_whatever_is_added(monkeypatch):
    added = {"resnet20.a_gcu": "resnet20.gcu_muon_cifar10", "resnet20.a_relu": "resnet20.relu_muon_cifar10"}
    monkeypatch.setattr(catalogue, "list_pretrained", lambda: sorted([*added, *RELEASED]))
    monkeypatch.setattr(catalogue, "shipped_config", lambda name: shipped_config(added.get(name, name)))
    assert catalogue.shipped_for("resnet20")[:2] == ["resnet20.gcu_cifar10", "resnet20.relu_cifar10"]


def test_each_architecture_and_activation_has_one_default():
    def kind(name):
        return catalogue.family(name), shipped_config(name)["model"]["conv_activation"]

    for shared in {kind(name) for name in RELEASED}:
        names = {name for name in RELEASED if kind(name) == shared}
        assert len(names & catalogue.DEFAULT_WEIGHTS if len(names) > 1 else names) == 1, names
