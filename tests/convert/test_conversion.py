import copy
import pickle
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from second_device import on_second_device
from torch import nn
from torch.distributions import Normal
from torch.utils.data import DataLoader, TensorDataset

from gcu_zoo import InputError, convert_activations, replace_activations
from gcu_zoo.convert.distillation import Teacher
from gcu_zoo.convert.layer_calls import LayerCall


class Maps(nn.Module):
    """Batch norm, a shared in-place ReLU, a depthwise convolution and a function call."""

    shape = (3, 12, 12)
    image_size = 12

    def __init__(self):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8)
        self.conv2, self.bn2 = nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.BatchNorm2d(8)
        self.conv3, self.relu, self.head = nn.Conv2d(8, 16, 3, 2), nn.ReLU(inplace=True), nn.Linear(16, 5)

    def forward(self, x):
        x = self.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(x))
        y += x
        return self.head(F.silu(self.conv3(self.relu(y))).mean((2, 3)))


class Tokens(nn.Module):
    shape = (7, 6)

    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Linear(6, 16), nn.Linear(16, 5)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)

    def forward(self, features):
        return self.head(self.layer(self.embed(features)).mean(1))


class Vectors(nn.Sequential):
    shape = (6,)

    def __init__(self):
        super().__init__(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 5))


def trained(kind, count=320):
    torch.manual_seed(0)
    model = kind()
    x = torch.randn(count + 200, *kind.shape) + torch.randn(
        count + 200, kind.shape[0], *[1] * (len(kind.shape) - 1)
    )
    labels = x.flatten(1)[:, :: x[0].numel() // 5][:, :5].argmax(1)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(15):
        optimizer.zero_grad()
        F.cross_entropy(model(x[:128]), labels[:128]).backward()
        optimizer.step()
    return model.eval(), x[:count], x[count:]


@torch.no_grad()
def error(model, original, x):
    return float(F.mse_loss(model(x).float(), original(x.float())) / original(x.float()).var())


def same_state(model, other):
    ours, theirs = model.state_dict(), other.state_dict()
    return ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in ours)


@pytest.mark.parametrize("kind", [Maps, Tokens, Vectors])
def test_a_converted_network_computes_nearly_the_same_and_is_restored(kind, capsys):
    model, x, unseen = trained(kind, 2000)
    original, random_state = copy.deepcopy(model), torch.get_rng_state()
    conversion = convert_activations(model, "gcu", x.split(50))
    assert torch.equal(random_state, torch.get_rng_state())
    assert error(model, original, unseen) < 0.03
    # The MLP's last site fits so well that refitting has nothing to gain there.
    assert conversion.error < conversion.steps["matched"].error * (1.1 if kind is Vectors else 1)
    assert conversion.error == pytest.approx(error(model, original, unseen), rel=0.7)
    assert conversion.agreement > 0.8 and all(0.8 < site.explained < 1 for site in conversion.sites)
    assert conversion.calibration_inputs + conversion.held_out_inputs == len(x)
    assert capsys.readouterr().out == f"{conversion}\n"

    restored = kind().eval()
    sites = replace_activations(restored, "gcu", match=True, example_inputs=None if kind is Maps else x[:3])
    assert [site.name for site in sites] == [site.name for site in conversion.sites]
    restored.load_state_dict(model.state_dict())
    for twin in restored, pickle.loads(pickle.dumps(model)):
        assert torch.equal(twin(unseen), model(unseen))
    assert error(copy.deepcopy(model).bfloat16(), model, unseen.bfloat16()) < 2e-3


@pytest.mark.slow
def test_every_form_of_batches_gives_the_same_network():
    model, x, _ = trained(Tokens, 150)
    forms = [
        x,
        DataLoader(TensorDataset(x, torch.zeros(len(x))), 7),
        ({"features": part, "label": part[:, 0, 0], "id": ["a"] * len(part)} for part in x.split(1)),
        [{"pixels": part, "labels": part[:, 0, 0]} for part in x.split(100)],
    ]
    results = [copy.deepcopy(model) for _ in forms]
    for twin, batches in zip(results, forms, strict=True):
        with torch.inference_mode():
            convert_activations(twin, "gcu", batches)
    assert all(same_state(twin, results[0]) for twin in results) and not same_state(model, results[0])


def test_sites_are_spared_and_the_layers_before_them_stay():
    model, x, _ = trained(Vectors)
    first = model[2].weight.clone()
    model.train()
    assert [site.name for site in convert_activations(model, "gcu", x, sites=-1).sites] == ["3"]
    assert type(model[1]) is nn.ReLU and torch.equal(model[2].weight, first)
    assert all(module.training for module in model.modules())


def test_dead_channels_get_sane_constants():
    model, x, _ = trained(Vectors)
    with torch.no_grad():
        model[0].weight[:4] = 0
        model[0].bias[4:8] = -50
    convert_activations(model, "gcu", x)
    assert model[1].matched_constants.abs().max() < 100


def test_a_tied_weight_is_not_refitted():
    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 8), nn.GELU(), nn.Linear(8, 8), nn.Linear(8, 20))
    model[4].weight = model[0].weight
    before = copy.deepcopy(model)
    convert_activations(model, "gcu", torch.randint(20, (100, 9)))
    assert torch.equal(model[0].weight, before[0].weight) and model[4].weight is model[0].weight
    assert not torch.equal(model[3].weight, before[3].weight)


@pytest.mark.slow
def test_a_transformers_model_converts_on_a_tokenizers_output_and_comes_back(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=30, n_positions=8, n_embd=16, n_layer=2, n_head=2)
    model, ids = transformers.GPT2LMHeadModel(config).eval(), torch.randint(30, (40, 8))
    batch = transformers.BatchEncoding({"input_ids": ids, "attention_mask": torch.ones_like(ids)})
    before = model.transformer.h[0].mlp.c_proj.weight.clone()
    assert convert_activations(model, "gcu", batch).error < 0.01
    assert not torch.equal(model.transformer.h[0].mlp.c_proj.weight, before)
    model.save_pretrained(tmp_path)
    restored = transformers.GPT2LMHeadModel.from_pretrained(tmp_path, transformers_weights=None)
    replace_activations(restored, "gcu", match=True, example_inputs=batch)
    assert torch.equal(restored(ids).logits, model(ids).logits)


class TwoHeads(nn.Module):
    """The first output has no site before it, and is far larger than the second."""

    def __init__(self):
        super().__init__()
        self.plain, self.deep = nn.Linear(6, 3), Vectors()

    def forward(self, x):
        return {"plain": 1000 * self.plain(x), "more": SimpleOutput(self.deep(x), x.sum())}


@dataclass
class SimpleOutput:
    logits: torch.Tensor
    loss: torch.Tensor


def test_every_output_is_measured_and_the_worst_is_reported():
    torch.manual_seed(0)
    model, x = TwoHeads(), torch.randn(600, 6)
    original = copy.deepcopy(model)
    with pytest.raises(InputError, match="a constant answer would be closer"):
        convert_activations(model, lambda z: 0 * z, x)
    conversion = convert_activations(model, "gcu", x)
    plain, deep = conversion.outputs
    assert (plain.error, plain.agreement) == (0, 1) and "output 1" in str(conversion)
    assert (conversion.error, conversion.agreement) == (deep.error, deep.agreement)
    assert conversion.error == pytest.approx(error(model.deep, original.deep, torch.randn(2000, 6)), rel=0.7)


@pytest.mark.parametrize(
    "wrap", [lambda y: torch.complex(y, y), lambda y: Normal(y, y.abs() + 1), lambda y: SimpleNamespace(y=y)]
)
def test_outputs_of_other_types_are_measured(wrap):
    class Wrapped(TwoHeads):
        def forward(self, x):
            return self.plain(x), wrap(self.deep(x))

    torch.manual_seed(0)
    conversion = convert_activations(Wrapped(), "gcu", torch.randn(64, 6), max_error=10)
    assert conversion.outputs[0].error == 0 < conversion.error
    assert conversion.held_out_inputs == 32 and "may be 25 points off" in str(conversion)


def test_a_network_that_takes_its_own_derivative_is_pointed_to_the_inner_one():
    class Slopes(TwoHeads):
        def forward(self, x):
            return torch.func.vmap(torch.func.jacrev(self.deep))(x)

    with pytest.raises(InputError, match="Convert the inner network"):
        convert_activations(Slopes(), "gcu", torch.randn(64, 6))


def test_the_result_says_what_range_it_holds_for_and_a_limit_can_be_raised():
    model, x, _ = trained(Vectors)
    conversion = convert_activations(model, lambda z: 0 * z, x.clamp(-1, 2), max_error=float("inf"))
    assert conversion.error > 0.5
    assert conversion.input_ranges == {"input": (-1, 2)} and "range: input from -1 to 2" in str(conversion)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.step, self.head = nn.Linear(4, 16), nn.Linear(16, 16), nn.Linear(16, 3)

    def forward(self, x):
        state = x.new_zeros(len(x), 16)
        for vector in x.unbind(1):
            state = F.relu(self.embed(vector) + self.step(state))
        return self.head(state)


def test_a_recurrent_loop_converts_on_mixed_lengths_and_runs_at_others():
    torch.manual_seed(0)
    model = Recurrent()
    original = copy.deepcopy(model)
    assert len(convert_activations(model, "gcu", [torch.randn(150, steps, 4) for steps in (4, 6)]).sites) == 1
    assert all(error(model, original, torch.randn(200, steps, 4)) < 0.05 for steps in (3, 20))


class Noisy(Vectors):
    def forward(self, x):
        return super().forward(x + 3 * torch.randn_like(x))


def test_a_network_that_draws_noise_is_compared_on_the_same_noise():
    torch.manual_seed(0)
    assert convert_activations(Noisy(), "gcu", torch.randn(400, 6)).error < 0.1


@pytest.mark.slow
@pytest.mark.parametrize("is_default", [False, True])
@on_second_device
def test_a_network_converts_and_distils_on_another_device(device, is_default):
    model, x, unseen = trained(Maps, 100)
    original = copy.deepcopy(model)
    model.to(device)
    if is_default:
        torch.set_default_device(device)
    conversion = convert_activations(model, "gcu", x.split(25), epochs=1)
    torch.set_default_device(None)
    assert {tensor.device for tensor in model.state_dict().values()} == {device}
    assert conversion.steps["refitted"].error < conversion.steps["matched"].error
    assert error(model.cpu(), original, unseen) < 0.1


def failing(x):
    yield from x.split(64)
    raise OSError("the disk is gone")


@pytest.mark.parametrize(
    ("activation", "batches", "options", "message"),
    [
        ("gcu", lambda x: [], {}, "too few inputs"),
        ("gcu", lambda x: x[:2], {}, "at least 32 .* got 2"),
        ("gcu", lambda x: x[:2].repeat(300, 1), {}, "at least 32 .* got 2"),
        ("gcu", lambda x: x, {"max_error": 1e-6}, "too far .* max_error"),
        ("gcu", lambda x: x, {"max_error": float("nan")}, "max_error must be"),
        ("gcu", lambda x: x, {"epochs": 1, "lr": 10.0}, "too far"),
        ("gcu", lambda x: x, {"epochs": 1, "lr": 1e9, "max_error": float("inf")}, "too far|isn't finite"),
        ("gcu", lambda x: [(x, x)], {"forward_args": 3}, "only 2 items"),
        ("gcu", lambda x: [{"input": x}, {"other": x}], {}, "lacks items"),
        (lambda z: 0 * z, lambda x: x, {}, "too far"),
        ("gcu", lambda x: x / 0, {}, "NaN or an infinite"),
        ("gcu", lambda x: x[:, :3], {}, "can't run on input"),
        ("gcu", lambda x: (x, x[:, :1]), {}, "can't run on input"),
        ("gcu", lambda x: ["photo.jpg"], {}, "a batch is a tensor"),
        ("gcu", failing, {}, "the disk is gone"),
        ("gcu", lambda x: x, {"sites": "9"}, "picks none"),
        ("gcu", lambda x: x, {"epochs": 1, "lr": 1e30}, "isn't finite"),
        (lambda z: z / 0, lambda x: x, {}, "aren't finite"),
        (None, lambda x: x, {}, "give the activation"),
    ],
)
def test_a_conversion_that_fails_leaves_the_model_as_it_was(activation, batches, options, message):
    model, x, _ = trained(Vectors)
    before = copy.deepcopy(model)
    with pytest.raises((InputError, OSError), match=message):
        convert_activations(model, activation, batches(x), **options)
    assert repr(model) == repr(before) and same_state(model, before)


@pytest.mark.slow
def test_distillation_gets_closer_and_never_sees_the_held_out_inputs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x, unseen = trained(Maps)
    original, seen = copy.deepcopy(model), set()

    def noting(teacher, inputs, loss=Teacher.loss):
        seen.update(inputs[:, 0, 0, 0].tolist())
        return loss(teacher, inputs)

    monkeypatch.setattr(Teacher, "loss", noting)
    conversion = convert_activations(model, "gcu", DataLoader(x, 16, shuffle=True), epochs=6)
    assert len(seen) == conversion.calibration_inputs
    assert conversion.steps["distilled"].error < conversion.steps["refitted"].error
    assert error(model, original, unseen) < 0.03 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("function", "shape", "kernel", "options"),
    [
        (F.conv1d, (2, 3, 11), (4, 3, 4), {"padding": "same", "dilation": 2}),
        (F.conv2d, (2, 4, 9, 8), (6, 2, 3, 2), {"stride": (2, 1), "padding": (1, 0), "groups": 2}),
        (F.conv3d, (2, 2, 5, 5, 5), (3, 2, 2, 2, 2), {"padding": "valid"}),
        (F.linear, (2, 5, 3), (4, 3), {}),
    ],
)
def test_a_layer_is_the_matrix_product_that_the_refit_takes_it_for(function, shape, kernel, options):
    x, weight = torch.randn(shape), torch.randn(kernel)
    layer = LayerCall.of(function, (x, weight), options)
    output = layer.channels_last(function(x, weight, **options))
    positions = torch.unravel_index(torch.arange(output.shape[:-1].numel()), output.shape[:-1])
    torch.testing.assert_close(layer.outputs_for(layer.inputs_at(positions)), output[positions])
