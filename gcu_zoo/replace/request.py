"""What a replacement is asked to do, and the sites that this picks."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from gcu_zoo.activations.registry import NATIVE, Choice, resolve
from gcu_zoo.activations.sources import Source
from gcu_zoo.errors import InputError
from gcu_zoo.replace.kinds import KINDS
from gcu_zoo.replace.norm_scale import parse_norm_scale
from gcu_zoo.replace.rerouting import separate_backward_error
from gcu_zoo.replace.selection import Sites, is_name, matches_name, parse_sites, select
from gcu_zoo.replace.trace import Call


@dataclass(frozen=True)
class Request:
    activations: dict[str, str]  # their names, by kind
    activation_args: dict[str, Any]
    sites: list[str] | None
    norm_scale: float | None  # None is auto
    match: bool = False
    sources: dict[str, Source] = field(default_factory=dict)  # what builds each one, by kind

    @classmethod
    def parse(
        cls,
        activations: Mapping[str, Choice],
        activation_args: dict[str, Any] | None,
        sites: Sites,
        norm_scale: float | str,
        match: bool = False,
    ) -> "Request":
        resolved = {kind: resolve(choice) for kind, choice in activations.items()}
        names = {kind: name for kind, (name, _) in resolved.items()}
        sources = {kind: source for kind, (_, source) in resolved.items() if source is not None}
        factor = parse_norm_scale(norm_scale) or (1.0 if match else None)  # matching needs no lower scale
        return cls(names, activation_args or {}, parse_sites(sites), factor, match, sources)

    @property
    def wanted(self) -> dict[str, str]:
        return {kind: name for kind, name in self.activations.items() if name != NATIVE}

    def served_by(self, calls: list[Call]) -> dict[str, str]:
        """For each kind of site to replace, the requested kind whose activation it gets.

        That is its own, except that `conv` serves every site of a network that has none of a requested
        kind. An MLP's sites are `dense` for a table of points and `conv` for a grid, and one call suits both.
        """
        if "conv" in self.wanted and not any(call.kind in self.wanted for call in calls):
            return dict.fromkeys(KINDS, "conv")
        return {kind: kind for kind in self.wanted}

    def candidates(self, calls: list[Call]) -> list[Call]:
        """The sites that `sites` numbers and picks from."""
        kinds = self.served_by(calls)
        return [call for call in calls if call.kind in kinds and call.reachable]

    def pick(self, calls: list[Call]) -> dict[Call, str]:
        """The calls that `sites` picks, each with the requested kind whose activation it gets.

        A name that picks no site may pick calls that the rules pass over, such as a gate's sigmoid.
        """
        offered, kinds = self.candidates(calls), self.served_by(calls)
        passed_over = [call for call in calls if call.kind is None and call.reachable]
        forced, patterns = [], []
        for pattern in self.sites or ():
            named = [call for call in offered + passed_over if matches_name(call.name, pattern)]
            if is_name(pattern) and named and named[0].kind is None:
                forced += named
            else:
                patterns.append(pattern)
        picked = {offered[at] for at in select([call.name for call in offered], self.sites and patterns)}
        return {
            call: kinds.get(call.kind or call.forced_kind, next(iter(self.wanted)))
            for call in calls
            if call in picked or call in forced
        }

    def choose(self, calls: list[Call]) -> dict[Call, str]:
        """As `pick`, but it refuses what can't be done, and warns of what it leaves out."""
        kinds = self.served_by(calls)
        if missed := [call.name for call in calls if call.kind in kinds and not call.reachable]:
            warnings.warn(
                f"these activations are called as functions out of reach, and stay: {', '.join(missed)}."
                " To have one replaced, call it through an nn.Module attribute.",
                stacklevel=5,
            )
        offered = self.candidates(calls)
        passed_over = [call.name for call in calls if call.kind is None and call.reachable]
        if not offered and not (self.sites and passed_over):
            counts = Counter(call.kind for call in calls if call.reachable)
            has = ", ".join(f"{counts[kind]} {kind}" for kind in KINDS)
            forcing = (
                f" sites= can name a call that is no site, such as {passed_over[0]}." if passed_over else ""
            )
            raise InputError(
                f"the model has no {' or '.join(self.wanted)} site to replace. Its sites: {has}.{forcing}"
            )
        chosen = self.pick(calls)
        for call in chosen:
            if call.has_separate_backward:
                raise separate_backward_error(call.name)
        for kind, name in self.wanted.items():
            if name != "relu" and kind not in chosen.values():
                reason = "sites picks" if any(call.kind == kind for call in offered) else "the model has"
                warnings.warn(
                    f"the {kind} activation {name} is unused: {reason} no {kind} site.", stacklevel=5
                )
        return chosen
