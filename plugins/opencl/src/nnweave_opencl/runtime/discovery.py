"""Finds the devices, and what each can do."""

import os
import re
from contextlib import suppress

import pyopencl as cl

from nnweave.backend import IRuntimeContext
from nnweave.concurrency import fork_safe_lock
from nnweave.errors import BackendUnavailable
from nnweave_opencl import NO_DRIVER
from nnweave_opencl.families import CPU, DESKTOP, FAMILIES, Family
from nnweave_opencl.runtime.device import Device
from nnweave_opencl.target import Target

_started_in = os.getpid()
"""The process that imported this module, and so started the drivers."""
_opened: dict[cl.Device, Device] = {}
_lock = fork_safe_lock()


class Choice(IRuntimeContext):
    """The device that a set of options picks. All runtimes share it."""

    def __init__(self, wanted: int | str | None, family: str | None) -> None:
        found = _usable_devices()
        names = [f"{n}: {card.name.strip()} ({card.platform.name})" for n, card in enumerate(found)]
        number = _pick(names, wanted)
        self._card = card = found[number]
        self.target = target_of(card, FAMILIES[family] if family else _family_of(card))
        self.devices = [name + " (chosen)" * (n == number) for n, name in enumerate(names)]

    @property
    def is_inherited(self) -> bool:
        return _started_in != os.getpid()

    @property
    def device(self) -> Device:
        """Opened on first use, so that listing the devices takes none of their memory."""
        with _lock:
            if self._card not in _opened:
                _opened[self._card] = Device(self._card)
            return _opened[self._card]


def target_of(card: cl.Device, family: Family) -> Target:
    most = min(family.threads, card.max_work_group_size, card.max_work_item_sizes[0])
    exact = cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
    return Target(
        family,
        threads=1 << most.bit_length() - 1,
        local_bytes=card.local_mem_size,
        argument_bytes=card.max_parameter_size,
        compute_units=card.max_compute_units,
        has_float64="cl_khr_fp64" in card.extensions.split(),
        divides_exactly=bool(card.single_fp_config & exact),
    )


def _usable_devices() -> list[cl.Device]:
    """GPUs first, and among them those with memory of their own."""
    if _started_in != os.getpid():
        raise BackendUnavailable(
            "OpenCL was started before this process was forked, and would hang; use it only in "
            'the child, or start processes with the method "spawn"'
        )
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        raise BackendUnavailable(NO_DRIVER) from error
    cards: list[cl.Device] = []
    for platform in platforms:
        with suppress(cl.Error):  # one broken driver must not hide the others
            cards += filter(_suits, platform.get_devices())
    if not cards:
        raise BackendUnavailable(NO_DRIVER)
    return sorted(cards, key=lambda card: (not _is_gpu(card), card.host_unified_memory))


def _suits(card: cl.Device) -> bool:
    is_old = re.match(r"OpenCL 1\.[01]", card.version)
    has_int64 = card.profile == "FULL_PROFILE" or "cles_khr_int64" in card.extensions
    is_ready = card.available and card.compiler_available and card.endian_little
    return bool(is_ready and has_int64 and not is_old)


def _is_gpu(card: cl.Device) -> bool:
    return bool(card.type & cl.device_type.GPU)


def _family_of(card: cl.Device) -> Family:
    if not _is_gpu(card):
        return CPU
    words = set(re.findall(r"\w+", card.vendor.lower()))
    return next((f for f in FAMILIES.values() if words.intersection(f.vendors)), DESKTOP)


def _pick(names: list[str], wanted: int | str | None) -> int:
    text = str(wanted or 0).lower()
    if text.isdecimal() and int(text) < len(names):
        return int(text)
    for number, name in enumerate(names):
        if not text.isdecimal() and text in name.lower():
            return number
    raise BackendUnavailable(f'no OpenCL device matches "{wanted}"; there are {"; ".join(names)}')
