"""Models that are stored as their differences from timm's weights, which a mock of the Hub serves."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import safetensors.torch
import torch
import yaml
from huggingface_hub import constants
from image_folders import picture, write_classes
from safetensors.torch import load_file
from tiny_base import BASE, serve_base

from gcu_zoo import Classifier, InputError, create_model, fit, load_pretrained, publish
from gcu_zoo.models.timm_models import pretrained_classes
from gcu_zoo.shipped_configs import shipped_configs
from gcu_zoo.zoo import Weights, loading, read_weights
from gcu_zoo.zoo.differences import Differences
from gcu_zoo.zoo.publishing import publish_weights, to_store

pytestmark = pytest.mark.slow

SAMPLE = Path(__file__).parents[1] / "samples/format2"
IDS = "n01440764", "n01443537", "n15075141"
SMALL = "--data.image_size=64", "--data.num_workers=0", "--sites=-2:"


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def front_matter(folder):
    return yaml.safe_load(Path(folder, "README.md").read_text().split("---\n")[1])


@pytest.fixture
def base(hub):
    return serve_base(hub)


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", 12, IDS, size=(80, 60))


@pytest.fixture
def converted(base, cli, photos):
    outcome = cli("convert", BASE, "--data.root", photos, *SMALL, "--out=whole")
    assert outcome.code == 0, outcome.err
    return "whole"


def test_only_what_changed_is_stored_and_the_model_comes_back(cli, converted, base):
    assert cli("publish", converted, "--to=small", "--differences").code == 0
    assert (config_of(converted)["format"], config_of("small")["format"]) == (1, 2)
    whole, stored = read_weights(converted).state_dict, load_file("small/model.safetensors")
    changed = {key for key in whole if key not in base or not torch.equal(whole[key], base[key])}
    assert {name.partition(":")[0] for name in stored} == changed and "conv_stem.weight" not in changed
    assert {tensor.dtype for name, tensor in stored.items() if name.endswith(":steps")} == {torch.int8}
    assert all(torch.equal(stored[key], whole[key]) for key in whole.keys() - base.keys())

    before = torch.get_rng_state()
    model, exact = load_pretrained("small"), load_pretrained(converted)
    assert torch.equal(torch.get_rng_state(), before)
    images = model.preprocess(picture("cat"))[None]
    torch.testing.assert_close(model(images), exact(images), atol=0.01, rtol=0)
    assert model.classes[0] == "tench, Tinca tinca" and len(model.classes) == 1000
    for folder in converted, "small":
        assert front_matter(folder).items() >= {"base_model": BASE, "license": "apache-2.0"}.items()

    assert cli("publish", "small", "--to=again", "--differences", "--license=My-Own").code == 0
    assert config_of("again")["sha256"] == config_of("small")["sha256"]
    assert front_matter("again").items() >= {"license": "other", "license_name": "my-own"}.items()
    assert cli("publish", "small", "--to=alone").code == 0
    assert config_of("alone")["format"] == 1 and config_of("alone")["widened"]
    assert torch.equal(load_pretrained("alone")(images), model(images))


def test_a_fine_tuned_model_keeps_its_new_head_and_its_base(base, pets, tmp_path):
    run = {"data.dataset": "folder", "data.root": pets, "data.num_workers": 0, "trainer.max_epochs": 1}
    run |= {"trainer.precision": 32, "trainer.enable_progress_bar": False, "feature_maps.every_n_epochs": 0}
    first = {"model.arch": "timm/test_efficientnet", "model.pretrained": True, "run_dir": tmp_path / "first"}
    fit(run | first)
    fit(run | {"model.weights": tmp_path / "first", "run_dir": tmp_path / "second"})
    out = publish(tmp_path / "second", tmp_path / "out", differences=True, rescore=True, root=pets)
    rounded, exact = read_weights(out), read_weights(tmp_path / "second").state_dict
    assert torch.equal(rounded.state_dict["classifier.weight"], exact["classifier.weight"])
    torch.testing.assert_close(rounded.state_dict, exact, atol=1e-3, rtol=0)
    assert rounded.metrics["scored_as"] == "int8" and front_matter(out)["base_model"] == BASE
    assert "with these very weights" in Path(out, "README.md").read_text()


def test_rounding_keeps_small_channels_and_shrunken_variances():
    base = {"w": torch.zeros(3, 50), "bn.running_var": torch.ones(2), "gone": torch.ones(1)}
    weight = torch.linspace(-1, 1, 50) * torch.tensor([[1e-9], [0.0], [100.0]])
    trained = {"w": weight, "bn.running_var": torch.tensor([1e-7, 2.0])}
    rebuilt = Differences.between(base, trained).applied_to(base)
    assert rebuilt.keys() == trained.keys()
    assert ((rebuilt["w"] - weight).abs().amax(1) <= weight.amax(1) / 200).all()
    assert torch.equal(rebuilt["bn.running_var"], trained["bn.running_var"])


def test_an_efficientnet_b0_with_every_weight_changed_takes_under_6_mb(hub, tmp_path):
    arch = "timm/efficientnet_b0.ra_in1k"
    arguments = {"conv_activation": "gcu", "match": True}
    state = {k: v + (torch.randn_like(v) / 500 if v.dim() else 1) for k, v in serve_base(hub, arch).items()}
    for key in create_model(arch, **arguments).state_dict().keys() - state.keys():
        norm = key.partition(".act.")[0]
        state[key] = torch.randn(4, len(state[f"{norm}.weight"]))
    assert sum(key.endswith("matched_constants") for key in state) == 33
    metrics = {"agreement": 1, "samples": 1, "split": "held-out"}
    weights = Weights(
        {"arch": arch, **arguments}, state, pretrained_classes(arch), 224, (0,) * 3, (1,) * 3, metrics, {}
    )
    publish_weights(to_store(weights, arch, differences=True), str(tmp_path / "b0"), fp16=False, public=False)
    assert sum(file.stat().st_size for file in (tmp_path / "b0").iterdir()) < 5_950_000


def test_a_format_2_model_still_gives_its_logits(base):
    model = load_pretrained(SAMPLE)
    known = [0.1108, 0.3006, 0.1336]
    assert model(model.preprocess(picture("cat"))[None])[0].tolist() == pytest.approx(known, abs=1e-3)


def test_another_base_is_refused(hub, cli):
    serve_base(hub, seed=1)
    outcome = cli("predict", SAMPLE, "photo.png")
    assert outcome.code == 2 and BASE in outcome.err and "hash differs" in outcome.err


def test_offline_it_says_so_unless_the_base_is_in_the_cache(base, cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        outcome = cli("predict", SAMPLE, "photo.png")
    assert outcome.code == 2 and BASE in outcome.err and "offline" in outcome.err
    online = read_weights(SAMPLE).state_dict
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(read_weights(SAMPLE).state_dict, online)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"format": 3}, "newer.*Upgrade"),
        ({"differences": {}}, "damaged"),
        ({"base_model": {"name": "hf-hub:someone/else"}}, "base_model is not valid"),
        ({"base_model": {"name": "timm/local-dir:."}}, "this timm lacks"),
    ],
)
def test_a_wrong_config_gets_its_cause(hub, tmp_path, change, cause):
    sample = shutil.copytree(SAMPLE, tmp_path / "sample")
    (sample / "config.json").write_text(json.dumps(config_of(sample) | change))
    with pytest.raises(InputError, match=cause):
        load_pretrained(sample)


def test_what_did_not_start_from_timms_weights_is_refused(hub, cli, run):
    serve_base(hub, "timm/test_resnet.r160_in1k")
    for source in run, "resnet20.relu_cifar10":
        outcome = cli("publish", source, "--to=out", "--differences")
        assert outcome.code == 2 and "started from timm's pretrained weights" in outcome.err
    assert "one of them" in cli("publish", run, "--to=out", "--differences", "--fp16").err
    assert "timm's models" in cli("convert", "resnet20.relu_cifar10", "--out=out", "--differences").err
    assert not Path("out").exists()


def test_it_is_scored_beside_its_original_on_photos_named_by_wordnet_id(cli, hub, base, photos, tmp_path):
    base["classifier.bias"][999] = 100  # so that the original is right on one class of the three
    hub.commit(BASE, {"model.safetensors": safetensors.torch.save(base)})
    assert cli("convert", BASE, "--data.root", photos, *SMALL, "--out=first", "--differences").code == 0
    weights = read_weights("first")
    weights.state_dict["classifier.bias"][0] = 200
    publish_weights(replace(weights, differences=None), "other", fp16=False, public=False)
    assert "not compared" in cli("verify", "first", "--data.root", photos).out
    assert "WordNet id" in cli("publish", "other", "--to=out", "--rescore").err

    for file in [*(photos / IDS[0]).iterdir()][:6]:
        file.unlink()
    rescore = "--differences", "--rescore", "--data.root", photos, "--data.crop_pct=0.9"
    assert cli("publish", "other", "--to=out", *rescore).code == 0
    wanted = {"accuracy": 0.2, "original_accuracy": 0.4, "agreement": 0, "samples": 30, "scored_as": "int8"}
    assert config_of("out")["metrics"].items() >= wanted.items()
    assert load_pretrained("out").preprocess.crop_pct == 0.9
    assert "| 20.00% | 40.00% | 0.00% |" in Path("out/README.md").read_text()

    (flat := tmp_path / "flat").mkdir()
    for file in photos.glob("*/*"):
        shutil.copy(file, flat / f"{file.parent.name}_{file.name}")
    outcome = cli("verify", "out", "--data.root", flat)
    assert outcome.code == 0 and outcome.out.split()[-1] == "ok"
    assert "measured 20.00% (the original 40.00%, agreement 0.00%)" in outcome.out
    config = config_of("out")
    config["metrics"]["agreement"] = 0.5
    Path("out/config.json").write_text(json.dumps(config))
    assert cli("verify", "out", "--data.root", flat).code == 1
    picture("cat").save(flat / "n99999999_cat.png")
    assert "n99999999_cat.png has no WordNet id" in cli("verify", "out", "--data.root", flat).err


def test_verify_and_list_skip_shipped_models_for_other_data(cli, converted, photos, tmp_path, monkeypatch):
    shipped = tmp_path / "shipped"
    publish(converted, shipped / "tiny.in1k", differences=True, rescore=True, root=photos)
    shutil.copytree(SAMPLE.with_name("format1"), shipped / "tiny.digits")
    monkeypatch.setattr(loading, "SHIPPED_FOLDER", shipped)

    def verdicts(*flags):
        outcome = cli("verify", *flags)
        assert outcome.code == 0, outcome.err
        return {line.split()[0]: "skipped" in line for line in outcome.out.splitlines()}

    assert verdicts("--data.root", photos) == {"tiny.in1k": False, "tiny.digits": True}
    shutil.rmtree(constants.HF_HUB_CACHE)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert verdicts() == {"tiny.in1k": True, "tiny.digits": False}
    assert "%) top-1 on 36 scoring photos" in cli("list", "weights").out


def test_a_distillation_ships_with_its_originals_classes_crop_and_licence(base, cli, photos):
    model = {"arch": BASE, "pretrained": True, "conv_activation": "gcu", "match": True, "distil": True}
    data = {"dataset": "unlabelled", "root": str(photos), "image_size": 64, "num_workers": 0}
    quiet = {"max_epochs": 1, "precision": 32, "enable_progress_bar": False}
    config = {"model": model | {"sites": "-2:"}, "data": data, "trainer": quiet, "run_dir": "run"}
    result = fit(config)
    assert fit(config, {"resume": True}) == result
    uncropped = fit(config, {"run_dir": "uncropped", "data.crop_pct": None})
    assert fit(config, {"run_dir": "uncropped", "resume": True}) == uncropped != result
    assert cli("publish", "run", "--to=out", "--differences", "--rescore", "--data.root", photos).code == 0
    assert config_of("out")["classes"] == pretrained_classes(BASE)
    assert config_of("out")["preprocessing"]["crop_pct"] == 0.95

    tuning = {"model": {"weights": "out"}, "data": data | {"dataset": "folder"}, "trainer": quiet}
    with pytest.warns(UserWarning, match="the head is new"):
        tuned = fit(tuning, {"run_dir": "tuned", "publish_to": "pets"})
    assert tuned["setting"]["data.crop_pct"] == load_pretrained("pets").preprocess.crop_pct == 0.95
    for folder in "out", "pets":
        assert front_matter(folder).items() >= {"base_model": BASE, "license": "apache-2.0"}.items()


@pytest.mark.parametrize("name", [name for name in shipped_configs() if name.endswith("_in1k")])
def test_a_shipped_distillation_config_trains(base, cli, photos, name):
    small = f"--model.arch={BASE}", f"--data.root={photos}", "--data.batch_size=4", "--data.val_fraction=0.2"
    outcome = cli("fit", "--config", name, *small, *SMALL[:2], "--trainer.max_epochs=1", "--run_dir=run")
    assert outcome.code == 0, outcome.err
    assert "agreement" in read_weights("run").metrics


def test_a_conversion_keeps_its_originals_crop(converted):
    assert load_pretrained(converted).preprocess.crop_pct == 0.95


def test_timms_weights_are_matched_unless_that_is_turned_off(base):
    matched = Classifier(BASE, pretrained=True, conv_activation="gcu", sites="0")
    assert matched.hparams["match"] and torch.equal(matched.network.bn1.weight, base["bn1.weight"])
    with pytest.warns(UserWarning, match="destroys their accuracy"):
        plain = Classifier(BASE, pretrained=True, conv_activation="gcu", sites="0", match=False)
    torch.testing.assert_close(plain.network.bn1.weight, 0.3 * base["bn1.weight"])
