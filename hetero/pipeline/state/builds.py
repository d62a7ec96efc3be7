"""What a pipeline's workers have built, and whether a new worker has built the same."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

import torch

from hetero.errors import SpecError, UnavailableError
from hetero.modules import Blueprint, is_foreign, is_pretrained
from hetero.modules.construction.sources import version_of_pretrained
from hetero.pipeline.identity import (
    CODE,
    PRETRAINED,
    Identity,
    differences,
    digest,
    identity_of_code,
    identity_of_spec,
    pinned,
)
from hetero.pipeline.setup import PipelineSetup
from hetero.runtime.driver import Driver
from hetero.spec import PipelineSpec, source_of
from hetero.worker.state.module_state import ModuleState
from hetero.worker.state.weights import Weights
from hetero.worker.worker import Worker

Checksums = Mapping[str, int]
"""Of each weight's bytes, by its name."""


class _Build(NamedTuple):
    """One worker's."""

    files: Identity
    values: dict[str, tuple[int, bool]]  # as `ModuleState.as_built` gives them
    weights: Checksums | None


class Builds:
    """Only the user's classes and pretrained models are asked: the spec decides all others."""

    def __init__(self, driver: Driver, blueprint: Blueprint, setup: PipelineSetup) -> None:
        self._driver = driver
        self._blueprint = blueprint
        self._setup = setup
        self._spec = blueprint.spec
        self._unknown = {
            module.name
            for module in self._spec.modules
            if is_foreign(module.type) or is_pretrained(module.type)
        }
        self._first: dict[str, _Build] = {}  # by the address of each worker's first replica
        self._reproducible: set[str] = set()

    def survey(self, with_weights: bool) -> Identity:
        """Once, before anything has run. `with_weights` if nothing is going to replace those."""
        identity = identity_of_spec(self._spec)
        if not self._unknown:
            return identity
        builds = self._ask(self._driver.workers.addresses, with_weights)
        self._first = {group[0]: builds[group[0]] for group in self._driver.replicas}
        files = {key: value for build in builds.values() for key, value in build.files.items()}
        values = {
            key: value for build in self._first.values() for key, value in build.values.items()
        }
        self._reproducible = self._reproducible_among(values)
        if found := self._difference_in(builds):
            raise SpecError(
                f"the replicas of worker '{found[0]}' differ in {found[1]}; give every node the "
                "same files, and draw random numbers only from the global generators",
                "workers",
            )
        unseen = {name for name in self._unknown if f"code:{name}" not in files}
        identity |= identity_of_code(self._spec, unseen) | files | self._of_values(values)
        self._setup.spec = pinned(self._setup.spec, identity, always=True)
        return identity

    def check(self, replaced: Collection[str], with_weights: bool) -> None:
        if self._first and (found := self._difference_in(self._ask(replaced, with_weights))):
            raise UnavailableError(
                f"the new worker '{found[0]}' differs from the lost one in {found[1]}, and would "
                "give other answers; undo that change, or start the pipeline again"
            )

    def initial_checksums(self) -> dict[str, Checksums]:
        """Those that `survey` took, by address."""
        return {address: build.weights for address, build in self._first.items() if build.weights}

    def _ask(self, addresses: Iterable[str], with_weights: bool) -> dict[str, _Build]:
        asked = list(addresses)
        spec, names = self._setup.spec, self._unknown
        states = self._driver.call_each(asked, ModuleState.as_built)
        found = self._driver.call_each(asked, _files_and_weights, spec, names, with_weights)
        return {
            address: _Build(files, values, weights)
            for address, values, (files, weights) in zip(asked, states, found, strict=True)
        }

    def _difference_in(self, builds: Mapping[str, _Build]) -> tuple[str, str] | None:
        kinds = *PRETRAINED, *CODE, "initial"
        for group in self._driver.replicas:
            first = self._identity_of(self._first[group[0]])
            for address in builds.keys() & group:
                own = self._identity_of(builds[address])
                if found := differences(first, own, kinds, self._unknown):
                    return address, found
        return None

    def _identity_of(self, build: _Build) -> Identity:
        weights = _by_module("initial", build.weights or {})
        return build.files | self._of_values(build.values) | weights

    def _of_values(self, values: Mapping[str, tuple[int, bool]]) -> Identity:
        return _by_module("built", {k: v[0] for k, v in values.items() if k in self._reproducible})

    def _reproducible_among(self, values: Mapping[str, tuple[int, bool]]) -> set[str]:
        """A plain value counts if this process built it alike, unlike a time or a process's id."""
        here = ModuleState(self._blueprint.modules, torch.device("meta")).as_built()
        return {name for name, value in values.items() if value[1] or value == here.get(name)}


def digest_of(checksums: Iterable[Mapping[str, int | str]]) -> str:
    items = sorted(item for share in checksums for item in share.items())
    return hashlib.sha256(repr(items).encode()).hexdigest()


def _by_module(kind: str, checksums: Checksums) -> Identity:
    grouped: dict[str, dict[str, int]] = {}
    for name, checksum in checksums.items():
        grouped.setdefault(source_of(name), {})[name] = checksum
    return {f"{kind}:{name}": digest(own) for name, own in grouped.items()}


def _files_and_weights(
    worker: Worker, spec: PipelineSpec, among: set[str], with_weights: bool
) -> tuple[Identity, Checksums | None]:
    weights = worker.context.weights
    own = among & weights.modules.keys()
    files = identity_of_code(spec, own)
    for module in spec.modules:
        name, revision = module.args.get("name"), module.args.get("revision")
        is_asked = module.name in own and is_pretrained(module.type)
        if is_asked and name and (version := version_of_pretrained(str(name), revision)):
            files[f"pretrained:{module.name}"] = version
        if is_asked and (adapters := getattr(weights.modules[module.name], "adapters", None)):
            files |= {f"{kind}:{module.name}": found for kind, found in adapters.identity.items()}
    return files, Weights.digest(weights) if own and with_weights else None
