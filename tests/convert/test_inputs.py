"""Which of the user's inputs a conversion takes, and what it takes of each."""

import copy
import errno
import tempfile
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset, SubsetRandomSampler, TensorDataset

from gcu_zoo import InputError, convert_activations
from gcu_zoo.convert import calibration
from gcu_zoo.convert.batch_inputs import BatchReader
from gcu_zoo.convert.calibration import MAX_INPUTS, keys_of, sampled


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def sample_of(batches):
    """The inputs that are fitted on, and the held-out ones."""
    with sampled(batches, BatchReader(nn.Identity())) as sample:
        return torch.cat(list(sample.fitting)), torch.cat(list(sample.held_out))


def converted(model, batches, **options):
    twin = copy.deepcopy(model).eval()
    return twin, convert_activations(twin, "gcu", batches, **options)


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x,
        lambda x: x.split(1000),
        lambda x: (part for part in x.split(1000)),
        lambda x: DataLoader(TensorDataset(x, x), 500),
    ],
)
def test_inputs_in_order_are_sampled_from_end_to_end(form):
    fitting, held_out = sample_of(form(torch.arange(20_000.0)[:, None]))
    assert (len(fitting), len(held_out)) == (4096, 512)
    for part in fitting, held_out, fitting[:512]:
        assert part.histc(4, 0, 20_000).min() > 0.18 * len(part)


def test_order_and_copies_change_nothing_and_held_out_inputs_are_unseen():
    x = torch.randn(6000, 2)
    fitting, held_out = sample_of(x)
    again = sample_of([x[torch.randperm(len(x))], x[:3000]])
    assert torch.equal(fitting, again[0]) and torch.equal(held_out, again[1])
    assert len(torch.cat([fitting, held_out]).unique(dim=0)) == MAX_INPUTS


class Huge(Dataset):
    reads = 0

    def __len__(self):
        return 10**9

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index], dtype=torch.float64)


def test_a_loader_is_read_only_as_far_as_needed_and_within_its_sampler():
    fitting, _ = sample_of(DataLoader(data := Huge(), 256))
    assert data.reads == MAX_INPUTS and fitting.max() > 9e8
    chosen = torch.cat(sample_of(DataLoader(data, 16, sampler=SubsetRandomSampler(range(100, 200)))))
    assert sorted(chosen[:, 0].tolist()) == list(range(100, 200))


def test_an_endless_stream_ends_at_its_limit_and_is_not_kept():
    alive = []

    def endless():
        while True:
            alive.append(weakref.ref(batch := torch.randn(4096, 2)))
            assert sum(ref() is not None for ref in alive) <= 3
            yield batch

    with pytest.warns(UserWarning, match="first 294,912 inputs"):
        assert len(sample_of(endless())[0]) == 4096


def test_inputs_come_back_as_they_were_from_a_file_that_stays_small(monkeypatch):
    monkeypatch.setattr(calibration, "_BYTES_IN_MEMORY", 100)
    x = torch.randn(15_000, 3, 2, 2).bfloat16().contiguous(memory_format=torch.channels_last)
    with sampled(x, BatchReader(nn.Identity())) as sample:
        batch = next(iter(sample.fitting))
        assert sample.fitting._file.seek(0, 2) <= (MAX_INPUTS + 1) * x[0].nbytes
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert all((x == row).flatten(1).all(1).any() for row in batch[:5])


def test_a_full_temporary_folder_is_named(monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(tempfile, "TemporaryFile", full)
    assert len(sample_of(torch.randn(900, 4))[0]) == 800  # Small inputs need no file.
    monkeypatch.setattr(calibration, "_BYTES_IN_MEMORY", 100)
    with pytest.raises(InputError, match="No space left.*TMPDIR"):
        sample_of(torch.randn(900, 4))


class Conditional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 16), nn.Linear(4, 16)
        self.rest = nn.Sequential(nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x, cond=None):
        return self.rest(self.first(x) + (0 if cond is None else 4 * self.second(cond)))


class KeywordOnly(Conditional):
    def forward(self, x, *, y=None):
        return super().forward(x, y)


class Wrapper(Conditional):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


class Flagged(Conditional):
    def forward(self, x, features=False):
        return self.first(x) if features else super().forward(x)


class WithLoss(Conditional):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return logits if labels is None else (F.cross_entropy(logits, labels), logits)


def test_an_optional_argument_is_asked_about_and_then_used():
    model, x, cond = Conditional(), torch.randn(500, 4), torch.randn(500, 4)
    with pytest.raises(InputError, match="argument cond. Pass forward_args=2"):
        converted(model, [(x, cond)])
    twin, conversion = converted(model, [(x, cond, x[:, 0])], forward_args=2)
    wanted = model(x, cond).detach()
    real = F.mse_loss(twin(x, cond).detach(), wanted) / wanted.var()
    assert conversion.error == pytest.approx(float(real), rel=0.5)
    assert conversion.input_ranges.keys() == {"x", "cond"}


X, LABELS = torch.ones(8, 4), torch.arange(8) % 3


@pytest.mark.parametrize(
    ("kind", "batch", "forward_args", "taken"),
    [
        (Conditional, (X, LABELS), None, 1),
        (Conditional, (X, X), 1, 1),
        (Conditional, (X, X[:, :3]), None, "forward_args=2"),
        (Conditional, X, 2, "a batch has one item"),
        (Flagged, (X, X[:, :3]), None, 1),
        (Conditional, (X, X, LABELS), None, "forward_args=2"),
        (Wrapper, (X, X), None, "forward_args=2"),
        (Wrapper, (X, LABELS), None, 1),
        (WithLoss, (X, LABELS), None, 1),
        (WithLoss, {"x": X, "labels": LABELS}, None, {"x"}),
        (Conditional, {"x": X, "cond": X, "id": LABELS}, None, {"x", "cond"}),
        (Conditional, ({"x": X, "cond": X}, LABELS), None, {"x", "cond"}),
        (KeywordOnly, {"x": X, "y": X}, None, {"x", "y"}),
        (Wrapper, {"x": X, "cond": X, "label": LABELS}, None, {"x", "cond"}),
    ],
)
def test_only_what_the_model_has_no_use_for_is_left_out(kind, batch, forward_args, taken):
    reader = BatchReader(kind(), forward_args)
    if isinstance(taken, str):
        with pytest.raises(InputError, match=taken):
            reader.inputs_of(batch)
    else:
        inputs = reader.inputs_of(batch)
        assert inputs is X if taken == 1 else inputs.keys() == taken


class TimeFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 16), nn.ReLU(), nn.Linear(16, 3))

    def forward(self, x):
        return self.layers(x.cumsum(0)).mean(0)


def test_batches_whose_rows_belong_together_are_kept_whole():
    conversion = converted(TimeFirst(), [torch.randn(5, 30, 4) for _ in range(9)])[1]
    assert (conversion.calibration_inputs, conversion.held_out_inputs) == (210, 60)
    with pytest.raises(InputError, match="too few batches"):
        converted(TimeFirst(), torch.randn(5, 300, 4))


class Tagger(nn.Module):
    """Each position sees the mean of the real ones."""

    def __init__(self, padding_idx=None):
        super().__init__()
        self.embed = nn.Embedding(20, 8, padding_idx)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 4))

    def forward(self, ids, attention_mask=None, pad_mask=None):
        real = ~pad_mask if pad_mask is not None else ids > 0 if attention_mask is None else attention_mask
        x = self.embed(ids)
        return self.layers(x + ((x * real[..., None]).sum(1) / real.sum(1, keepdim=True))[:, None])


@pytest.mark.parametrize(
    ("padding_idx", "margins", "batch"),
    [
        (None, (0, 30), lambda ids: {"ids": ids, "attention_mask": (ids > 0).long()}),
        (None, (30, 0), lambda ids: {"ids": ids, "attention_mask": ids > 0}),
        (None, (0, 30), lambda ids: {"ids": ids, "pad_mask": ids == 0}),
        (0, (0, 30), lambda ids: ids),
    ],
)
def test_padding_changes_neither_the_fit_nor_the_figures(padding_idx, margins, batch):
    model, short, long = Tagger(padding_idx), torch.randint(1, 20, (40, 4)), torch.randint(1, 20, (40, 6))
    plain, expected = converted(model, [batch(short), batch(long)])
    wider = [2 if margin else 0 for margin in margins]
    padded, conversion = converted(model, batch(F.pad(torch.cat([F.pad(short, wider), long]), margins)))
    assert conversion == expected and torch.equal(padded(long), plain(long))
    reader = BatchReader(model)
    assert keys_of(batch(F.pad(short, margins)), reader) == keys_of(batch(short), reader)


class FixedLength(Tagger):
    """It takes one length only, and gives the padding a large output that any conversion reproduces."""

    def forward(self, ids, attention_mask):
        logits = super().forward(ids.view(-1, 12), attention_mask)
        return logits.where(attention_mask[..., None], 100 * torch.arange(4.0))


@pytest.mark.parametrize("epochs", [0, pytest.param(1, marks=pytest.mark.slow)])
def test_padding_that_cannot_be_cut_off_is_not_counted(epochs):
    model, ids = FixedLength(), F.pad(torch.randint(1, 20, (400, 3)), (0, 9))
    twin, conversion = converted(model, [{"ids": ids, "attention_mask": ids > 0}], epochs=epochs)
    ours, theirs = (network(ids, ids > 0)[:, :3].detach() for network in (twin, model))
    assert conversion.error == pytest.approx(float(F.mse_loss(ours, theirs) / theirs.var()), rel=0.5)
