import json

import pytest
import torch
from PIL import Image

from gcu_zoo import create_model
from gcu_zoo.activations.kernels import kernel_name
from gcu_zoo.bench import plain_script
from gcu_zoo.bench.kernels import measure_large
from gcu_zoo.bench.parts import PARTS, describe
from gcu_zoo.bench.timing import Measurement, interleave
from gcu_zoo.bench.turns import contender


@pytest.mark.slow
def test_every_part_runs_and_is_written(cli, tmp_path):
    outcome = cli("bench", "--quick", "--out", "out", "--only", *PARTS)
    assert outcome.code == 0, outcome.err
    assert f"kernel: {kernel_name(torch.device('cpu'))}" in outcome.out
    parts = {path.stem: json.loads(path.read_text()) for path in (tmp_path / "out").glob("*.json")}
    assert set(parts) == set(PARTS) >= {"activation", "figure6", "step", "fit", "sweep", "gpu"}
    ratios = {ratio["name"]: ratio["median"] for part in parts.values() for ratio in part["ratios"]}
    assert all(name in outcome.out and median > 0 for name, median in ratios.items())
    assert ratios["bytes saved for backward, GCU ÷ x * cos(x)"] == 0.5
    seconds = parts["fit"]["seconds"]
    assert ratios["fit ÷ bare loop"] == seconds["fit"][0] / seconds["bare loop"][0]
    assert ratios["transfer ÷ a linear probe"] > 1 and "calls ÷ modules, two of three replaced" in ratios
    assert ratios["converting resnet20.relu_cifar10 ÷ running it once on the same inputs"] > 1
    with Image.open(tmp_path / "out/figure6.png") as picture:
        assert picture.format == "PNG"


def test_the_parts_that_download_run_only_when_named(cli, monkeypatch):
    asked = []
    monkeypatch.setattr("gcu_zoo.bench.parts.run_benchmark", lambda parts, *_: asked.extend(parts) or [])
    assert cli("bench").code == 0
    assert set(PARTS) - set(asked) == {"conversion", "transfer"}


@pytest.mark.slow
def test_one_part_alone(cli, tmp_path):
    assert cli("bench", "--quick", "--only", "step").code == 0
    assert [path.name for path in (tmp_path / "runs/bench").iterdir()] == ["step.json"]
    ratios = json.loads((tmp_path / "runs/bench/step.json").read_text())["ratios"]
    assert {ratio["name"]: ratio["target"] for ratio in ratios}[
        "ResNet-20 step with matched GCU ÷ with ReLU"
    ] == 1.1


@pytest.mark.slow
def test_the_gpu_part_runs_on_a_cpu_too():
    result = measure_large(torch.device("cpu"), quick=True)
    assert [ratio.target for ratio in result.ratios] == [1.1] * 6 + [1.05, 1.1]


def test_each_round_gives_everyone_a_turn_and_the_first_is_dropped():
    order = []

    def turn(name):
        order.append(name)
        return order.count(name)

    assert interleave({name: lambda name=name: turn(name) for name in "ab"}, 9)["b"] == list(range(2, 11))
    assert {"".join(order[start : start + 2]) for start in range(0, 20, 2)} == {"ab", "ba"}


def test_ratios_are_taken_round_by_round_and_judged():
    result = Measurement("made up", {"ours": [1, 20, 6, 4, 5], "theirs": [1, 10, 2, 1, 1]})
    result.compare("loose", "ours", "theirs", 3)
    result.compare("tight", "ours", "theirs", 2.9)
    loose, tight = describe("part", result, judge=True).splitlines()[-2:]
    assert "3.00  (2.00–4.00)" in loose and loose.endswith("met") and tight.endswith("missed")


def test_the_plain_script_trains_the_same_network():
    ours, theirs = create_model("compact_cnn"), plain_script.Model()
    assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters()]


def test_a_process_that_fails_is_quoted(tmp_path):
    with (
        pytest.raises(ChildProcessError, match="No module named"),
        contender("absent", folder=str(tmp_path)) as process,
    ):
        process.await_report()
