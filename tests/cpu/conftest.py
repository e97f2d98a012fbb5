from dataclasses import replace

import pytest

from nnweave_cpu import isa
from nnweave_cpu.platform import processor


@pytest.fixture
def imitate(monkeypatch):
    """Gives sessions the lanes, tiles and packing of any instruction set, in the host's code."""
    host, sets = processor.host_target(), list(isa.ISAS.values())

    def choose(number):
        target = replace(host, isa=sets[number % len(sets)])
        monkeypatch.setattr(processor, "host_target", lambda _=None: target)

    return choose
