"""What `fit` tells the user when a run starts, is interrupted and ends."""

import shlex
from collections.abc import Mapping
from typing import Any

from gcu_zoo.activations.registry import NATIVE
from gcu_zoo.data.unlabelled import UNLABELLED
from gcu_zoo.hardware import describe_device
from gcu_zoo.runs.folder import RunFolder
from gcu_zoo.runs.setting import CONV, DENSE, HISTORY
from gcu_zoo.training.assembly import Assembly
from gcu_zoo.training.config.description import RunDescription
from gcu_zoo.training.distributed import launched_layout
from gcu_zoo.training.run_plan import RunPlan
from gcu_zoo.user_code import import_flags

DIVERGENCE_ADVICE = (
    "Lower model.lr, turn on model.match, or set trainer.gradient_clip_val."
    " `gcu-zoo inspect` shows the initial gradients."
)


def describe_start(run: RunDescription, built: Assembly, plan: RunPlan) -> str:
    setting, data, trainer, saved = plan.record["setting"], built.data, built.trainer, run.checkpoint
    start = f"after epoch {saved.about['epoch']} of {saved.path}" if saved else f"seed {run.seed}"
    processes = f"{trainer.world_size} processes, " if trainer.world_size > 1 else ""
    branch = (
        f", a new run that branches off {setting[HISTORY]}"
        if saved and plan.is_new and HISTORY in setting
        else ""
    )
    prefix = "matched " if setting.get("model.match") else ""
    conv, dense = (setting[key] if setting[key] == NATIVE else prefix + setting[key] for key in (CONV, DENSE))
    classes = "no labels" if data.dataset == UNLABELLED else f"{data.num_classes} classes"
    return (
        f"Training {setting['model.arch']} (conv {conv}, dense {dense}) on {data.dataset}, {start}\n"
        f"  data: {sum(data.class_counts):,} training images of {data.image_size} px,"
        f" {classes}{'; val is the test split' if data.val_is_test else ''}\n"
        f"  on: {processes}{describe_device(trainer.strategy.root_device)}, {trainer.precision}\n"
        f"  into: {plan.folder.path}{branch}"
    )


def describe_scores(split: str, figures: Mapping[str, Any]) -> str:
    if figures.get("dataset") == UNLABELLED:
        return (
            f"agreement with the original {figures['accuracy']:.2%} on {figures['samples']:,} held-out images"
        )
    top5 = f"top-5 {figures['top5_accuracy']:.2%}, " if figures.get("top5_accuracy") is not None else ""
    return (
        f"{split} accuracy {figures['accuracy']:.2%} on {figures['samples']:,} images"
        f" ({top5}balanced {figures['balanced_accuracy']:.2%}, loss {figures['loss']:.4f})"
    )


def resume_hint(folder: RunFolder) -> str:
    if folder.checkpoint_file.exists():
        flags = ["--ckpt_path", str(folder.checkpoint_file.resolve())]
    elif folder.config_file.exists():
        flags = ["--run_dir", str(folder.path.resolve()), "--resume", "true"]
    else:
        return "Nothing was written."
    launcher = ", under the same launcher" if launched_layout() else ""
    return f"To resume{launcher}:\n  {shlex.join(['gcu-zoo', 'fit', *flags, *import_flags()])}"
