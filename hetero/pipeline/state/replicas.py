"""Keeps the replicas of a worker identical. Their tensors go from one to another, never here."""

import logging
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain, compress
from typing import Any

from hetero.errors import ClusterError
from hetero.runtime.driver import Driver
from hetero.runtime.runs import Deadline
from hetero.worker.replicas import sharing
from hetero.worker.replicas.group import Terms
from hetero.worker.replicas.member import Member
from hetero.worker.state.module_state import ModuleState
from hetero.worker.state.weights import Weights
from hetero.worker.state.written_weights import WrittenWeights
from hetero.worker.worker import Worker

logger = logging.getLogger(__name__)

LEAST_SECONDS = 10.0  # for an operation, or for a group to form, however short the `timeout`
_MOST_FORMING_SECONDS = 60.0
_COLLECTIVE_SECONDS = 3600.0  # beyond the `timeout`: a bucket may wait while a replica compiles


class Addresses:
    """Of some workers' replicas."""

    def __init__(self, groups: Iterable[list[str]]) -> None:
        self.groups = list(groups)  # one for each worker
        self.all = list(chain(*self.groups))
        self.firsts = [group[0] for group in self.groups]
        self.replicated = [group for group in self.groups if len(group) > 1]


class Replicas:
    """Call its methods within `Supervisor.exclusively`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        groups, firsts = driver.replicas, driver.first_replicas
        counts = driver.call_each(firsts, Weights.count)
        self.trainable = Addresses(compress(groups, [parameters for parameters, _ in counts]))
        self.buffered = Addresses(compress(groups, [buffers for _, buffers in counts]))
        self.stateful = Addresses(compress(groups, map(any, counts)))
        self.with_own_code = Addresses(
            compress(groups, driver.call_each(firsts, ModuleState.exists))
        )
        self._writable = Addresses(compress(groups, driver.call_each(firsts, WrittenWeights.exist)))
        self._seconds = max(driver.workers.options.timeout, LEAST_SECONDS)

    def sum_gradients(self) -> None:
        """Give every replica of a worker the sum of their gradients."""
        self._together(self.trainable.replicated, Member.start_sum)

    def share_buffers(self) -> None:
        """Replicas take the first one's, as in DistributedDataParallel, and its attributes too."""
        groups = self.buffered.replicated
        others = [group for group in self.with_own_code.replicated if group not in groups]
        self._together(groups + others, _start_sharing_buffers)
        self._driver.dispatcher.are_firsts_ahead = False

    def share_written_weights(self) -> None:
        """Before an update. A training forward that writes to a weight runs on the first alone."""
        self._together(self._writable.replicated, _start_sharing_written_weights)

    def _together(self, groups: list[list[str]], start: Callable[[Any], bool]) -> None:
        """An operation of `Member`'s. If it raises `ClusterError`, it has changed nothing.

        The groups are formed whenever one turns out to be missing, broken or stuck.
        """
        driver, members = self._driver, list(chain(*groups))
        try:
            self._perform(members, start)
        except ClusterError as cause:
            logger.debug("forming the groups of %s, since %s", members, cause)
            try:
                for group in groups:
                    self._form(group)
                self._perform(members, start)
            except ClusterError as error:
                driver.call_each(members, Member.leave)  # which raises if the cause is a death
                names = " or ".join(f"'{group[0]}'" for group in groups)
                raise ClusterError(
                    f"the replicas of worker {names} cannot reach each other ({error}); let their "
                    "nodes connect on any TCP port, at the addresses by which Ray knows them"
                ) from error
        driver.call_each(members, Member.adopt)

    def _perform(self, members: list[str], start: Callable[[Any], bool]) -> None:
        deadline = Deadline(self._seconds)
        done = self._driver.call_each(members, start)
        while members := [member for member, has in zip(members, done, strict=True) if not has]:
            if deadline.has_passed:
                raise ClusterError(f"'{members[0]}' waited {deadline.seconds:g} s for the others")
            done = self._driver.call_each(members, Member.advance)

    def _form(self, group: list[str]) -> None:
        """NCCL refuses two members on one GPU, and needs a process for each."""
        driver, seconds = self._driver, min(self._seconds, _MOST_FORMING_SECONDS)
        gpus = set(driver.call_each(group, Member.gpu)) - {None}
        uses_nccl = len(gpus) == len(group) and not driver.workers.options.in_process
        terms = Terms(len(group), uses_nccl, seconds, self._seconds + _COLLECTIVE_SECONDS)
        driver.call_each(group, Member.join, terms)
        deadline, known = Deadline(seconds), dict[str, bytes]()
        while group:
            answers = driver.call_each(group, Member.meet, known)
            known |= {key: value for _, new in answers for key, value in new.items()}
            group = list(compress(group, [not is_formed for is_formed, _ in answers]))
            if group and deadline.has_passed:
                raise ClusterError(f"'{group[0]}' did not connect in {seconds:g} s")


def _start_sharing_buffers(worker: Worker) -> bool:
    share = partial(sharing.share_buffers, worker.context.weights, worker.part(ModuleState))
    return worker.context.member.start(share)


def _start_sharing_written_weights(worker: Worker) -> bool:
    share = partial(sharing.share_written_weights, worker.part(WrittenWeights))
    return worker.context.member.start(share)
