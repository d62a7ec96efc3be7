"""A process group of one worker's replicas. Nothing here waits for another replica."""

import os
import threading
from collections.abc import Callable, Generator, Mapping
from datetime import timedelta
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, distributed

from hetero import compat

Work = Any
"""torch's handle on a collective."""

Operation = Generator[Work, None, Callable[[], None]]
"""Yields each collective that it must wait for. It changes nothing, but returns what does."""


class Terms(NamedTuple):
    """What all members of a group are told."""

    size: int
    uses_nccl: bool
    forming_seconds: float
    # After this long, torch ends a collective. The caller gives up on one much sooner.
    collective_seconds: float


class Group:
    """It connects on a thread of its own, while the caller carries keys between its members.

    So the rendezvous needs no server, and only hetero's own links reach it.
    """

    def __init__(self, rank: int, terms: Terms, host: str, device: torch.device) -> None:
        self.rank, self.size = rank, terms.size
        self._store = distributed.HashStore()
        self._backends: dict[str, Any] = {}  # by the type of a tensor's device
        self._works: list[Work] = []
        self._error: Exception | None = None
        self._forming = threading.Thread(
            target=self._form, args=(terms, host, device), name="hetero-group", daemon=True
        )
        self._forming.start()

    def meet(self, known: Mapping[str, bytes], seconds: float) -> tuple[bool, dict[str, bytes]]:
        """Takes the keys of all members so far. Gives whether it is connected, and its new keys."""
        for key in known.keys() - set(self._store.list_keys()):
            self._store.set(key, known[key])  # type: ignore[arg-type]
        self._forming.join(seconds)
        is_formed = not self._forming.is_alive()
        if self._error is not None:
            raise self._error
        new = set(self._store.list_keys()) - known.keys()
        return is_formed, {key: self._store.get(key) for key in new}

    def all_reduce(self, tensor: Tensor, operation: Any = None) -> Work:
        """In place, and by default a sum. Every member gets the same bits."""
        options = distributed.AllreduceOptions()
        if operation is not None:
            options.reduceOp = operation
        return self._keep(self._backends[tensor.device.type].allreduce([tensor], options))

    def broadcast(self, tensor: Tensor) -> Work:
        """From the first member."""
        return self._keep(self._backends[tensor.device.type].broadcast(tensor, 0))

    def settle(self) -> None:
        """Let go of the collectives, which have all ended."""
        self._works = []

    def close(self) -> None:
        """The others' collectives then fail, and so they close too."""
        is_busy = not all(work.is_completed() for work in self._works)
        if "cuda" in self._backends:
            self._backends["cuda"].abort()  # it does nothing to gloo
        held = [self._backends, self._works]
        self._backends, self._works = {}, []
        if is_busy:  # gloo's destructor waits for them
            threading.Thread(target=held.clear, name="hetero-old-group").start()

    def _keep(self, work: Work) -> Work:
        self._works.append(work)
        return work

    def _form(self, terms: Terms, host: str, device: torch.device) -> None:
        backends, patience = self._backends, timedelta(seconds=terms.collective_seconds)
        try:
            options = compat.gloo_options(host, timedelta(seconds=terms.forming_seconds))
            gloo = distributed.ProcessGroupGloo(self._store, self.rank, self.size, options)
            gloo.set_timeout(patience)
            backends["cpu"] = backends[device.type] = gloo
            if terms.uses_nccl:
                backends["cuda"] = self._nccl(host, device, patience)
        except Exception as error:
            self._error = error

    def _nccl(self, host: str, device: torch.device, patience: timedelta) -> Any:
        for interface, addresses in psutil.net_if_addrs().items():
            if any(address.address == host for address in addresses):
                os.environ.setdefault("NCCL_SOCKET_IFNAME", f"={interface}")
        store = distributed.PrefixStore("nccl", self._store)
        nccl = distributed.ProcessGroupNCCL(store, self.rank, self.size, patience)  # type: ignore[arg-type]
        nccl.eager_connect_single_device(device)
        return nccl
