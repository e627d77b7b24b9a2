import json
from pathlib import Path

import pytest
import torch
import yaml
from image_folders import picture

from gcu_zoo import list_pretrained, load_pretrained
from gcu_zoo.shipped_configs import shipped_configs
from gcu_zoo.zoo import loading, read_weights

ROOT = Path(__file__).parents[2]
# A name's weights never change: add to this file, and edit none of its entries.
RELEASED = json.loads((ROOT / "tests/samples/shipped_weights.json").read_text())


def test_every_shipped_name_is_on_record():
    assert list_pretrained() == sorted(RELEASED)


def test_the_weights_fit_in_15_mb():
    assert sum(file.stat().st_size for file in loading.SHIPPED_FOLDER.glob("*/*")) < 15e6


@pytest.mark.parametrize("name", RELEASED)
def test_a_name_keeps_its_weights_and_its_logits(name):
    assert read_weights(name).sha256 == RELEASED[name]["sha256"]
    model = load_pretrained(name)
    with torch.no_grad():
        logits = model(model.preprocess(picture("cat"))[None])[0]
    assert logits.tolist() == pytest.approx(RELEASED[name]["logits"], abs=5e-3)


@pytest.mark.parametrize("name", RELEASED)
def test_the_listed_accuracy_is_the_files_wherever_it_is_shown(name, cli):
    metrics = read_weights(name).metrics
    assert metrics["scored_as"] == "float16"
    pages = [(ROOT / page).read_text(encoding="utf-8") for page in ("README.md", "docs/weights.md")]
    for text in cli("list", "weights").out, *pages:
        assert any(name in line and f"{metrics['accuracy']:.2%}" in line for line in text.splitlines())


@pytest.mark.parametrize("name", [name for name in RELEASED if ".gcu_" in name])
def test_a_gcu_model_has_a_relu_twin(name):
    ours, twin = read_weights(name), read_weights(name.replace(".gcu_", ".relu_"))
    assert (ours.model_args["conv_activation"], twin.model_args["conv_activation"]) == ("gcu", "relu")
    for section in "data", "trainer":
        assert ours.recipe[section] == twin.recipe[section]
    assert ours.recipe["run"]["data_fingerprint"] == twin.recipe["run"]["data_fingerprint"]


@pytest.mark.parametrize("name", RELEASED)
def test_a_shipped_config_has_the_recipe(name):
    weights = read_weights(name)
    config = "paper/cifar10" if name.startswith("compact_cnn") else f"zoo/{name.replace('.', '_')}"
    wanted = yaml.safe_load(shipped_configs()[config].read_text(encoding="utf-8"))
    trained = weights.recipe | {"model": weights.model_args | weights.recipe["model"]}
    assert wanted.pop("seed_everything") == trained["run"]["seed"]
    del wanted["model"]["conv_activation"]  # paper/cifar10 serves both twins
    for section, keys in wanted.items():
        for key, value in keys.items():
            # PyYAML reads 1e-4 as text.
            assert trained[section][key] == (float(value) if type(trained[section][key]) is float else value)
