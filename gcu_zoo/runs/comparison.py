"""What `compare` keeps beside its trials: what it was last asked, and which code is the current one."""

from dataclasses import asdict, dataclass, field, fields
from pathlib import Path

from gcu_zoo.errors import InputError
from gcu_zoo.files import check_format, read_json, write_json
from gcu_zoo.runs.setting import ACTIVATION_CODE, CONV, Setting, identity
from gcu_zoo.runs.upgrade import upgraded_comparison

COMPARISON_FILE = "comparison.json"
# A trial's setting has the activation's label under CONV, its version under ACTIVATION_CODE, and these.
TASK = "task"  # This entry has the version of the training function.
PARAMS = "params."  # The entry of each key of the grid starts so.
READ = "read"  # Under this, a trial's result has the files and variables that it read, each with its digest.


@dataclass
class ComparisonRecord:
    name: str  # This is the training function's name.
    metric: str = ""
    mode: str = ""
    select: str | None = None
    select_mode: str | None = None
    baselines: list[str] = field(default_factory=list)
    bounds: list[float | None] | None = None
    detect: float | None = None
    paired: bool = False
    anytime: bool = False  # Seeds were added until it was decided, by this call or an earlier one.
    ranges: dict[str, list[float]] = field(default_factory=dict)  # `tune` gave these.
    # Where tries on a seed of their own choose a point: the identity of each point's entries.
    tried_points: list[str] = field(default_factory=list)
    task: str = ""
    grid_keys: list[str] = field(default_factory=list)
    activation_codes: dict[str, str | None] = field(default_factory=dict)
    # The digest of each variable that the training function uses. They serve only to say what has changed.
    variables: dict[str, str] = field(default_factory=dict)

    @classmethod
    def read(cls, folder: Path) -> "ComparisonRecord | None":
        if not (file := folder / COMPARISON_FILE).exists():
            return None
        content = upgraded_comparison(read_json(file))
        check_format(content.get("format"), file)
        if missing := [item.name for item in fields(cls) if item.name not in content]:
            raise InputError(f"{file} is damaged: it has no {missing[0]}.")
        return cls(**{item.name: content[item.name] for item in fields(cls)})

    def write(self, folder: Path) -> None:
        write_json(folder / COMPARISON_FILE, asdict(self))

    def why_outdated(self, setting: Setting) -> str | None:
        """Why a trial can't stand beside those of the last call. None if it can."""
        label, code = setting.get(CONV, ""), setting.get(ACTIVATION_CODE)
        if setting[TASK] != self.task:
            return f"from another version of {self.name} ({setting[TASK]})"
        if self.activation_codes.get(label, code) != code:
            return f"from another version of the activation {label}"
        point = {key: value for key, value in setting.items() if key.startswith(PARAMS)}
        if {key.removeprefix(PARAMS) for key in point} != set(self.grid_keys):
            return "from a grid with other keys"
        if self.tried_points and identity(point) not in self.tried_points:
            return "at points outside the present search"
        return None


def comparison_folder(trial: Path) -> Path:
    """The folder of the comparison that a trial belongs to, even after it was moved into a subfolder."""
    return next((folder for folder in trial.parents if (folder / COMPARISON_FILE).exists()), trial.parent)
