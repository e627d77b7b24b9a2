"""The help of `fit`, `validate` and `test`: the keys that most runs need, and the way to the others."""

from jsonargparse import ArgumentParser

from gcu_zoo.command_names import IMPORT_HELP
from gcu_zoo.errors import unknown_name
from gcu_zoo.tables import text_table
from gcu_zoo.training.config.parser import SECTIONS, add_section

COMMON_KEYS = {
    "config": ("NAME_OR_FILE", "one from `gcu-zoo list configs`, or yours; later ones win"),
    "model.arch": ("NAME", "one from `gcu-zoo list models`, or timm/<name>"),
    "model.conv_activation": ("NAME", "after convolutions: gcu, relu, ...; null keeps the network's own"),
    "model.dense_activation": ("NAME", "the same in the dense head"),
    "model.match": ("BOOL", "fit the new activation to the old; by default, for trained weights"),
    "model.sites": ("GLOBS", "replace only these sites, such as 'layer4.*'"),
    "model.pretrained": ("true", "start from timm's pretrained weights"),
    "model.weights": ("SOURCE", "a checkpoint or a published model"),
    "model.optimizer": ("NAME", "adamw, muon, sgd or rmsprop"),
    "model.lr": ("RATE", "the learning rate, at its peak"),
    "model.schedule": ("NAME", "constant, cosine or one_cycle"),
    "data.dataset": ("NAME", "digits, cifar10, ..., or folder for your own images"),
    "data.root": ("DIR", "where the images are"),
    "data.image_size": ("PIXELS", "the side that images are brought to"),
    "data.batch_size": ("N", "images at a time, in each process"),
    "trainer.max_epochs": ("N", "how long to train"),
    "trainer.devices": ("N", "how many GPUs"),
    "trainer.precision": ("NAME", "32, bf16 or 16; by default bf16 where the hardware has it"),
    "seed_everything": ("N", "the seed"),
    "run_dir": ("DIR", "the run's folder; by default a new one under runs/"),
    "resume": ("true", "start the run in run_dir, or continue it"),
    "ckpt_path": ("PATH", "a checkpoint or run folder, which brings its settings along"),
}
_FOR_SCORING = ("ckpt_path", "model.weights", "config", "data.dataset", "data.root", "data.batch_size")


def help_text(parser: ArgumentParser, topic: str) -> str:
    """`topic` is empty, `all` or a section."""
    if topic == "all":
        return parser.format_help()
    if topic in SECTIONS:
        section = ArgumentParser(
            prog=parser.prog, usage=f"%(prog)s [--{topic}.KEY VALUE ...]", add_help=False
        )
        add_section(section, topic)
        return section.format_help()
    if topic:
        raise unknown_name("topic of --help", topic, ["all", *SECTIONS])
    keys = COMMON_KEYS if parser.prog.endswith("fit") else _FOR_SCORING
    common = [(f"  --{key} {COMMON_KEYS[key][0]}", COMMON_KEYS[key][1]) for key in keys]
    more = [
        ("  --help SECTION", f"the keys of {', '.join(SECTIONS)}"),
        ("  --help all", "every key"),
        ("  --print_config", "every key with its value, as a config file"),
        ("  --import FILE_OR_MODULE", IMPORT_HELP),
    ]
    table = text_table([("common keys:", ""), *common, ("", ""), ("more:", ""), *more])
    return (
        f"usage: {parser.prog} [--config NAME_OR_FILE] [--KEY VALUE ...]\n\n{parser.description}\n\n{table}"
    )
