"""A sweep of tiny trials, beside the same trials as separate `fit` commands."""

from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from gcu_zoo.bench.timing import Measurement, command_seconds
from gcu_zoo.files import write_text
from gcu_zoo.flags import as_flags
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.runs.stored import find_runs
from gcu_zoo.zoo.checkpoints import load_checkpoint

_SWEEP = "{method: grid, parameters: {model.conv_activation: {value: gcu}}}"
_TINY = {
    "config": "quickstart",
    "model.arch_args.width": 0.25,
    "data.image_size": 12,
    "trainer.max_epochs": 2,
    "trainer.accelerator": "cpu",
}


def measure_sweep(quick: bool) -> Measurement:
    trials, flags = 1 if quick else 12, as_flags(_TINY)
    result = Measurement(
        f"{trials} × 2 epochs of a small CNN on digits, one at a time, without W&B; one round"
    )
    with TemporaryDirectory() as name:
        folder = Path(name)
        write_text(folder / "sweep.yaml", _SWEEP)
        fits = [
            ["fit", *flags, f"--seed_everything={seed}", f"--run_dir=fits/{seed}"] for seed in range(trials)
        ]
        # The sweep runs between the two halves, so that a drift in the machine's speed hits both sides.
        before = sum(command_seconds(fit, folder) for fit in fits[::2])
        sweep = command_seconds(["sweep", "sweep.yaml", "--out=sweep", f"--seeds={trials}", *flags], folder)
        after = sum(command_seconds(fit, folder) for fit in fits[1::2])
        torch.testing.assert_close(_weights(folder / "sweep"), _weights(folder / "fits"), rtol=0, atol=0)
    result.seconds = {"sweep": [sweep], "separate fits": [before + after]}
    result.compare("sweep ÷ separate fits, with equal weights", "sweep", "separate fits", 0.4)
    return result


def _weights(root: Path) -> dict[int | None, dict[str, torch.Tensor]]:
    files = {run.seed: RunFolder(run.folder).checkpoint_file for run in find_runs(root)}
    return {seed: load_checkpoint(file).network_state for seed, file in files.items()}
