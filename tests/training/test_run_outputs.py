"""What a run leaves beside its figures: its warnings, its base model and the sheet of mistakes."""

import warnings
from unittest.mock import patch

import pytest
import torch
import yaml
from image_folders import picture, write_splits
from PIL import Image
from tiny_runs import TINY, result_of

import gcu_zoo
from gcu_zoo.training.callbacks import mistakes
from gcu_zoo.training.run_warnings import RunWarnings

PETS = "--data.dataset=folder", "--data.root=my pets", "--data.val_fraction=null"
SHIPPED, LICENSED = "compact_cnn.gcu_cifar10", "resnet20.gcu_muon_cifar10"


@pytest.mark.slow
@pytest.mark.parametrize("action", ["always", "ignore"])
def test_warnings_reach_the_result_and_the_card_and_outlast_a_resume(cli, tmp_path, action):
    write_splits(tmp_path / "my pets", train=3, test=1)
    flags = f"--model.weights={SHIPPED}", *PETS, "--trainer.max_epochs=1", "--run_dir=run"
    with warnings.catch_warnings(record=True, action=action) as shown:
        assert cli("fit", *flags).code == 0
    assert sum("head is new" in str(warning.message) for warning in shown) == (action == "always")
    assert cli("fit", "--ckpt_path=run", "--trainer.max_epochs=2", "--publish_to=first").code == 0
    [kept] = result_of(tmp_path / "run")["warnings"]
    assert "head is new" in kept
    assert cli("publish", "first", "--to=second").code == 0
    assert f"\n- {kept}\n" in (tmp_path / "second/README.md").read_text()


@pytest.mark.parametrize(
    ("given", "kept"),
    [
        ("/data/Jane Doe/pets has no splits.", "<path> has no splits."),
        ("can't write in /var/cache (full).", "can't write in <path> (full)."),
        (r"see 'C:\Users\jane\x.csv', or ~/x.", "see '<path>', or <path>."),
        ("cat/jane.PNG equals b.jpeg.", "<path> equals <path>."),
        ("timm/resnet18 has val/acc 1 / 2; see docs/install.md.",) * 2,
    ],
)
def test_a_kept_warning_names_no_path(given, kept):
    heard = RunWarnings(["/data/Jane Doe/pets"])
    with warnings.catch_warnings(action="ignore"), heard.listening():
        warnings.warn_explicit(given, UserWarning, gcu_zoo.__file__, 1, "gcu_zoo.data")
        warnings.warn("another library's", stacklevel=1)
    assert heard.messages == [kept]


@pytest.mark.slow
def test_a_card_names_the_model_that_its_run_started_from_and_its_licence(cli, tmp_path):
    def card_from(source, name):
        flags = (
            "--trainer.max_steps=1",
            "--data.image_size=8",
            f"--run_dir={name}_run",
            f"--publish_to={name}",
        )
        assert (
            cli(
                "fit",
                f"--model.weights={source}",
                *flags,
                "--trainer.limit_val_batches=1",
                "--trainer.limit_test_batches=1",
            ).code
            == 0
        )
        card = (tmp_path / name / "README.md").read_text()
        return yaml.safe_load(card.split("---\n")[1])["license"], card

    for source, name in (LICENSED, "child"), ("child_run", "grandchild"):
        licence, card = card_from(source, name)
        assert licence == "mit" and f"weights of {LICENSED}, whose licence is mit." in card
    assert cli("publish", "child", "--to=private_name", "--license=cc-by-nc-4.0").code == 0
    licence, card = card_from("private_name", "third")
    assert licence == "cc-by-nc-4.0" and "private" not in card + (tmp_path / "third/config.json").read_text()


@pytest.mark.slow
def test_the_sheet_has_the_most_confident_mistakes_in_order(cli, tmp_path):
    with patch.object(mistakes, "_draw", wraps=mistakes._draw) as draw:
        assert cli("fit", *TINY, "--run_dir=run").code == 0
    title, shown, pictures, _ = draw.call_args.args
    images, labels = gcu_zoo.ImageData("digits", image_size=12).sample_batch("test", 10**6)
    sureness, answers = gcu_zoo.load_pretrained("run")(images).softmax(1).max(1)
    worst = sureness.where(answers != labels, 0).topk(24).indices
    assert title.endswith(f"test split: 24 of {(answers != labels).sum()}")
    assert [(each.label, each.answer) for each in shown] == [(labels[at], answers[at]) for at in worst]
    torch.testing.assert_close(torch.stack(pictures), images[worst])
    assert Image.open(tmp_path / "run/mistakes.png").size > (1000, 1000)


@pytest.mark.slow
def test_the_sheet_finds_a_wrong_label(cli, tmp_path):
    root = write_splits(tmp_path / "my pets", train=20, test=2)
    picture("dog", seed=5).save(root / "test/cat/really a dog.png")
    flags = *TINY, *PETS, "--data.batch_size=8", "--trainer.max_epochs=4"
    with patch.object(mistakes, "_fitted", wraps=mistakes._fitted) as captions:
        assert cli("fit", *flags, "--run_dir=run").code == 0
    label, answer, name = (call.args[0] for call in captions.call_args_list)
    assert (label, answer[-5:], name) == ("label: cat", ": dog", "test/cat/really a dog.png")
    assert result_of(tmp_path / "run")["warnings"] == []
