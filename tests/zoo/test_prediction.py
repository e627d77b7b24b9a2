import csv
import io
import json
import shutil

import pytest
from image_folders import picture
from PIL import Image

from gcu_zoo import load_pretrained


def test_predictions_are_the_models_and_give_the_runs_accuracy(cli, run, pets):
    done = cli("predict", run, pets / "test", "--format", "json", "--top_k", 9, "--batch_size", 2)
    predictions, model = json.loads(done.out)["predictions"], load_pretrained(run)
    assert done.code == 0 and [p["path"] for p in predictions] == sorted(map(str, pets.glob("test/*/*")))
    for prediction in predictions:
        expected = model(model.preprocess(Image.open(prediction["path"]))[None])[0].softmax(0).tolist()
        given = {entry["class"]: entry["probability"] for entry in prediction["top"]}
        assert given == pytest.approx(dict(zip(model.classes, expected, strict=True)), abs=1e-5)
    right = [f"/{p['top'][0]['class']}/" in p["path"] for p in predictions]
    assert sum(right) / len(right) == pytest.approx(json.loads((run / "result.json").read_text())["accuracy"])


def test_a_bad_file_does_not_lose_the_others(cli, published, pets, tmp_path):
    photos = shutil.copytree(pets / "test/cat", tmp_path / "photos")
    for name in "001b.jpg", "IMG.HEIC", "notes.txt", "._000.png":
        (photos / name).write_text("not a picture")
    (tmp_path / "empty").mkdir()
    done = cli("predict", published, "photos", "absent.png", "empty")
    assert done.code == 2 and [line.split()[0] for line in done.out.splitlines()[1:]] == [
        f"photos/00{index}.png" for index in range(3)
    ]
    assert len(done.err.splitlines()) == 4
    assert all(name in done.err for name in ("001b.jpg", "IMG.HEIC", "absent.png", "empty"))


def test_names_stay_text(cli, published, tmp_path):
    picture("cat").save(tmp_path / (name := "=1,\x1b[2J.png"))
    header, *rows = csv.reader(
        io.StringIO(cli("predict", published, name, "--format", "csv", "--top_k", 2).out)
    )
    assert header == ["path", "rank", "class", "probability"]
    assert [row[:2] for row in rows] == [[f"'{name}", "1"], [f"'{name}", "2"]]
    assert r"=1,\x1b[2J.png" in cli("predict", published, name).out


def test_bad_arguments(cli, published):
    assert "at least 1" in cli("predict", published, "a.png", "--top_k", 0).err
    assert "no weights at absent" in cli("predict", "absent", "a.png").err


def test_a_link_loop_and_a_name_with_a_tilde_lose_nothing(cli, published, pets, tmp_path):
    photos = shutil.copytree(pets / "test/cat", tmp_path / "photos")
    (photos / "z.png").symlink_to("z.png")
    shutil.copy(photos / "000.png", tmp_path / "~tmp1.png")
    answer = json.loads(cli("predict", published, "photos", "~tmp1.png", "--format=json").out)
    assert (len(answer["predictions"]), [error["path"] for error in answer["errors"]]) == (
        4,
        ["photos/z.png"],
    )
