import pytest
import yaml

from gcu_zoo.yaml_files import MAX_SIZE, parse_yaml


def aliases(levels, each, first="[x]", form="[{}]"):
    lines = [f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * each)) for n in range(levels)]
    return "\n".join([f"a0: &a0 {first}", *lines])


UNUSABLE = {
    "aliases": (aliases(9, 9), "too large"),
    "merges": (aliases(9, 9, "{k: 1}", "{{<<: [{}]}}"), "too large"),
    "long text": (aliases(2, 40, "x" * 1000), "too large"),
    "brackets": ("a: " + "[" * 1000 + "]" * 1000, "over 32 levels"),
    "a chain of aliases": (aliases(100, 1), "over 32 levels"),
    "a loop": ("a: &a [*a]", "too large"),
    "a list as a key": ("[a]: 1", "a key is a list"),
    "a wrong tag": ("a: !!int x", "not valid YAML"),
}


@pytest.mark.parametrize("case", UNUSABLE)
@pytest.mark.parametrize("command", [["fit", "--config"], ["sweep", "--out=out"]], ids=["config", "sweep"])
def test_a_file_past_a_limit_is_refused(cli, tmp_path, command, case):
    text, message = UNUSABLE[case]
    (tmp_path / "big.yaml").write_text(text)
    outcome = cli(*command, "big.yaml")
    assert outcome.code == 2 and "big.yaml" in outcome.err and message in outcome.err


@pytest.mark.parametrize("value", ["{width: 0.5", "[" * 1000 + "]" * 1000], ids=["unclosed", "deep"])
@pytest.mark.parametrize("command", [["inspect", "resnet20", "--arch_args"], ["fit", "--model.arch_args"]])
def test_a_flag_that_is_no_yaml_is_refused(cli, command, value):
    outcome = cli(*command, value)
    assert outcome.code == 2 and "arch_args" in outcome.err


def test_the_limit_is_where_it_is_said_to_be():
    row = "&row " + "x" * 990
    rows = (MAX_SIZE - 10) // 1000
    assert len(parse_yaml(f"[{row}" + ", *row" * (rows - 1) + "]")) == rows
    with pytest.raises(yaml.YAMLError):
        parse_yaml(f"[{row}" + ", *row" * rows + "]")


def test_anchors_and_merges_still_work():
    assert parse_yaml("a: &a {x: 1e-3}\nb: {<<: *a, y: 010}") == {
        "a": {"x": 0.001},
        "b": {"x": 0.001, "y": 10},
    }
