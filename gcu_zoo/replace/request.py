"""What a replacement is asked to do, and the sites that this picks, and the activations that it builds."""

import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import nn

from gcu_zoo.activations.registry import Choice, is_registered, resolve
from gcu_zoo.activations.sources import PlainFunction, Source, build, site_arguments
from gcu_zoo.errors import InputError
from gcu_zoo.process_state import private_randomness
from gcu_zoo.replace.adapters import Function
from gcu_zoo.replace.copies import placement
from gcu_zoo.replace.kinds import KINDS
from gcu_zoo.replace.norm_scale import parse_norm_scale
from gcu_zoo.replace.recognise import ARGUMENTS_MARK, NAME_MARK, activation_label
from gcu_zoo.replace.rerouting import separate_backward_error
from gcu_zoo.replace.selection import Sites, is_name, matches_name, parse_sites, select
from gcu_zoo.replace.trace import Call


@dataclass(frozen=True)
class Request:
    wanted: dict[str, str]  # the activations' names, by kind. A kind that keeps its own is left out.
    sources: dict[str, Source]  # For each kind of site, this builds its activation.
    activation_args: dict[str, Any]
    sites: list[str] | None
    norm_scale: float | None  # None stands for `auto`.
    match: bool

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
        sources = {kind: source for kind, (_, source) in resolved.items() if source is not None}
        wanted = {kind: resolved[kind][0] for kind in sources}
        factor = parse_norm_scale(norm_scale) or (1.0 if match else None)  # Matching needs no lower scale.
        return cls(wanted, sources, activation_args or {}, parse_sites(sites), factor, match)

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
            call: kinds.get(call.forced_kind, next(iter(self.wanted)))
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
            if method := call.sharing.bypasses.get(call.index):
                raise InputError(
                    f"{method} has a path on which the layer before {call.name} would keep its old"
                    " activation. Call the same module or function on both paths, or pick other `sites`."
                )
        for kind, name in self.wanted.items():
            if name != "relu" and kind not in chosen.values():
                reason = "sites picks" if any(call.kind == kind for call in offered) else "the model has"
                warnings.warn(
                    f"the {kind} activation {name} is unused: {reason} no {kind} site.", stacklevel=5
                )
        return chosen

    def new_activation(self, model: nn.Module, call: Call, kind: str) -> nn.Module:
        name, source = self.wanted[kind], self.sources[kind]
        arguments = site_arguments(source, call.channels or 1, call.axis) | self._arguments[kind]
        module = build(name, source, arguments).to(*placement(model))
        vars(module).update({NAME_MARK: name, ARGUMENTS_MARK: arguments})
        return module

    @cached_property
    def _arguments(self) -> dict[str, dict[str, Any]]:
        """`activation_args` go to each of the requested activations that takes them. One must."""
        refusals = {}
        for kind, name in self.wanted.items():
            try:
                with private_randomness():
                    _try_out(name, self.sources[kind], self.activation_args)
            except InputError as error:
                refusals[kind] = error
        if len(refusals) == len(self.wanted):
            raise next(iter(refusals.values()))
        return {kind: {} if kind in refusals else self.activation_args for kind in self.wanted}


def _try_out(name: str, source: Source, arguments: dict[str, Any]) -> None:
    """torch's activations look at their arguments only when they are called."""
    module = build(name, source, arguments)
    try:
        module.eval().forward(torch.zeros(2, 2, 2, 2))
    except Exception as error:  # Other errors may come from the shape, which is a guess.
        if arguments and isinstance(error, TypeError):
            raise InputError(f"activation {name!r} can't run with arguments {arguments}: {error}") from error


def same_activation(old: nn.Module, new: nn.Module, source: Source) -> bool:
    """Whether `new`, which `source` built, would change nothing but what `old` has learnt."""
    if (name := activation_label(new)) != activation_label(old):
        return False
    built_by = old.function if isinstance(old, Function | PlainFunction) else type(old)
    if not is_registered(name) and built_by is not source:
        return False  # Two functions may have one name, as all lambdas do.
    if isinstance(old, Function):
        return not old.args and old.kwargs.keys() <= {"inplace"} and not getattr(new, ARGUMENTS_MARK)
    if hasattr(old, ARGUMENTS_MARK):
        return type(old) is type(new) and getattr(old, ARGUMENTS_MARK) == getattr(new, ARGUMENTS_MARK)
    settings = [
        key for key, value in vars(new).items() if isinstance(value, str | float | int) and key[0] != "_"
    ]
    return all(getattr(old, key, None) == getattr(new, key) for key in {*settings} - {"inplace", "training"})
