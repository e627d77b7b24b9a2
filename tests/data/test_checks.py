import json

import numpy as np
import pytest
from image_folders import write_classes
from PIL import Image

from gcu_zoo import ImageData, InputError

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def set_up(root, **arguments):
    data = ImageData("folder", str(root), num_workers=0, **arguments)
    data.setup("fit")
    data.setup("fit")  # Lightning calls it again


def only_warning(root, **arguments):
    with pytest.warns(UserWarning) as caught:
        set_up(root, **arguments)
    (warning,) = caught
    return str(warning.message)


def test_long_images_are_cropped_only_on_request(tmp_path):
    set_up(write_classes(tmp_path / "wide", 3, size=(64, 36)))
    with pytest.raises(InputError, match="drops 75%.*data.resize"):
        set_up(long := write_classes(tmp_path / "long", 3, size=(16, 64)))
    for resize in "pad", "crop":
        set_up(long, resize=resize)
    with pytest.warns(UserWarning, match="drops 75%"):
        ImageData("folder", str(long), num_workers=0).setup("test")


@pytest.mark.slow
def test_only_a_new_run_is_refused(cli, tmp_path):
    write_classes(tmp_path / "long", 5, size=(16, 64))
    (tmp_path / "run.yaml").write_text("data: {dataset: folder, root: long, num_workers: 0}")
    fit = "fit", "--config=run.yaml", "--run_dir=run", "--resume=true", "--model.schedule=constant"
    assert "data.resize" in cli(*fit).err and not (tmp_path / "run").exists()
    assert cli(*fit, "--data.resize=crop", "--trainer.max_epochs=1").code == 0
    with pytest.warns(UserWarning, match="drops 75%"):
        assert cli(*fit, "--trainer.max_epochs=2").code == 0
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["epochs"] == 2 and any("drops 75%" in text for text in result["warnings"])


@pytest.mark.parametrize("top", [255, 1023, 4095])
def test_values_that_use_little_of_their_range(tmp_path, top):
    write_classes(tmp_path, 3)
    assert "no effect" in only_warning(tmp_path, pixel_range=top)
    for seed, path in enumerate(sorted(tmp_path.rglob("*.png"))):
        values = np.random.default_rng(seed).integers(top - 9, size=(8, 8), dtype=np.uint16)
        Image.fromarray(values).save(path)
    with pytest.raises(InputError, match=rf"data.pixel_range .* such as \[0, {top}\]"):
        set_up(tmp_path)
    assert "use only 0.0%" in only_warning(tmp_path, pixel_range=[5000, 6000])
    set_up(tmp_path, pixel_range=top)
