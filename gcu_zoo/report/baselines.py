"""Find the baseline of each setting, in time that grows no faster than their number."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, islice
from typing import NamedTuple

from gcu_zoo.errors import InputError
from gcu_zoo.report.groups import NATIVE, Group, is_replacement_key
from gcu_zoo.report.sections import Section
from gcu_zoo.runs.comparison import TASK
from gcu_zoo.runs.setting import CODE, Setting, canonical, differing_keys, identity

_ALIASES = {"silu": "swish", "none": NATIVE}
_DEFAULT = (f"{NATIVE}/{NATIVE}", "relu")
_MOST_CANDIDATES = 32


class Pair(NamedTuple):
    group: Group
    baseline: Group | None  # A baseline has itself here.
    why_none: str = ""


def plain_name(name: str) -> str:
    """The one spelling of an activation's name."""
    name = name.strip().lower()
    return _ALIASES.get(name, name)


def check_baselines(sections: Sequence[Section]) -> None:
    groups = [group for section in sections for group in section.groups]
    for name in dict.fromkeys(name for section in sections for name in section.question.baselines):
        if not any(_rank(group, [name]) for group in groups):
            names = {g.activations[0] if TASK in g.setting else "/".join(g.activations) for g in groups}
            raise InputError(
                f"no run has the baseline {name!r}. These runs have: {', '.join(sorted(names))}."
            )


def find_pairs(section: Section) -> list[Pair]:
    """Each group with each baseline. Two baselines meet once, so that no test counts twice."""
    pairs: dict[tuple[Group, Group | None], Pair] = {}
    for wanted in [[name] for name in section.question.baselines] or [list(_DEFAULT)]:
        for pair in _pair(section.groups, wanted, section.question.selected):
            if (pair.baseline, pair.group) not in pairs:
                pairs.setdefault((pair.group, pair.baseline), pair)
    return list(pairs.values())


def _rank(group: Group, wanted: Sequence[str]) -> tuple[int, ...] | None:
    """Lowest for the plainest form of the first choice; None for a group that is no baseline."""
    conv, dense = ours = list(map(plain_name, group.activations))
    for choice, name in enumerate(wanted):
        names = list(map(plain_name, name.split("/")))
        if conv == plain_name(name) or ours[: len(names)] == names:  # A trial's label may hold a slash.
            partial = bool(group.setting.get("model.sites"))
            inexact = TASK in group.setting and group.activations[0] != name
            return group.matched, choice, dense not in (conv, NATIVE), dense != conv, partial, inexact
    return None


def _pair(groups: Sequence[Group], wanted: Sequence[str], selected: Sequence[str]) -> Iterator[Pair]:
    recipes = {
        group: {k: v for k, v in group.setting.items() if not (is_replacement_key(k) or k in selected)}
        for group in groups
    }
    ranks = {group: rank for group in groups if (rank := _rank(group, wanted))}
    by_recipe = defaultdict(list)
    for group in ranks:
        by_recipe[identity(recipes[group])].append(group)
    pools = {}
    for recipe, members in by_recipe.items():
        plainest = min(ranks[base] for base in members)
        pools[recipe] = _Neighbours({base: base.setting for base in members if ranks[base] == plainest})
    everywhere = _Neighbours({base: recipes[base] for base in ranks})

    for group, own in recipes.items():
        # A baseline that needed no imported code also serves an activation that did.
        if pool := pools.get(identity(own)) or pools.get(identity(own | {CODE: None})):
            best = pool.nearest(group.setting)
            if len(best) == 1:
                yield Pair(group, best[0])
                continue
            why = (
                f"{' and '.join(base.label for base in best[:3])} would serve equally; report on one of them"
            )
        elif ranks:
            keys = differing_keys([own, recipes[everywhere.nearest(own)[0]]])
            why = f"the nearest one differs in {', '.join(keys)}"
            if keys == ["model.lr"]:
                why += " (--select model.lr compares each activation at its own rate)"
        else:
            why = f"no run of this model on this data has {' or '.join(wanted)} (--baseline names another)"
        yield Pair(group, None, why)


class _Neighbours:
    """Finds, among some groups, those whose settings differ from a given one in the fewest keys."""

    def __init__(self, settings: Mapping[Group, Setting]) -> None:
        self.keys = differing_keys(settings.values())
        self.values = {group: self._values(setting) for group, setting in settings.items()}
        self.index = defaultdict(list)
        for group, values in self.values.items():
            for pattern in (values, *self._with_one_blank(values)):
                self.index[pattern].append(group)

    def nearest(self, setting: Setting) -> list[Group]:
        """Among many groups, all that differ in two keys or more count as equally far."""
        values = self._values(setting)
        near = self.index.get(values) or chain(*(self.index.get(p, ()) for p in self._with_one_blank(values)))
        if found := list(islice(near, _MOST_CANDIDATES)):
            return found
        distances = {
            group: sum(a != b for a, b in zip(values, theirs, strict=True))
            for group, theirs in islice(self.values.items(), _MOST_CANDIDATES)
        }
        ordered = sorted(distances, key=distances.__getitem__)
        if len(self.values) > _MOST_CANDIDATES:
            return ordered
        return [group for group in ordered if distances[group] == distances[ordered[0]]]

    def _values(self, setting: Setting) -> tuple[str, ...]:
        return tuple(canonical(setting.get(key)) for key in self.keys)

    @staticmethod
    def _with_one_blank(values: tuple[str, ...]) -> list[tuple[str, ...]]:
        return [(*values[:place], "", *values[place + 1 :]) for place in range(len(values))]
