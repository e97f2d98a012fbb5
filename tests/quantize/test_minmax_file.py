import errno
import fcntl
import multiprocessing
import os
import signal
import struct

import numpy as np
import pytest

import nnweave
from nnweave_builtin.observers.minmax_file import RECORD, MinMaxFile, MinMaxRun
from tests.quantize.fuzz import attempt
from tests.support.corpus import onert_sample


def run_of(number, operators=3):
    records = np.array([(0, 0, index, -number, number) for index in range(operators)], RECORD)
    return MinMaxRun(records, records[:1])


def maxima(path):
    return [int(run.operators["max"][0]) for run in MinMaxFile(path)]


@pytest.fixture
def path(tmp_path):
    MinMaxFile(tmp_path / "minmax.bin").append(map(run_of, range(3)))
    return tmp_path / "minmax.bin"


def test_onerts_file_reads_and_is_written_back_the_same(tmp_path):
    source = onert_sample("minmax.bin")
    runs = list(MinMaxFile(source))
    assert [run.inputs[["min", "max"]].tolist() for run in runs] == [
        *([(-4, 2)], [(10, 40)], [(-8, 1)])
    ]
    assert MinMaxFile(tmp_path / "copy").append(runs) == 3
    assert (tmp_path / "copy").read_bytes() == source.read_bytes()


@pytest.mark.parametrize(
    ("contents", "complaint"),
    [
        (b"my thesis, the only copy", "not a minmax.bin"),
        (b"DMM", "not a minmax.bin"),
        (struct.pack("<4sII", b"DMMO", 2, 0), "version 2"),
        (struct.pack("<4sIIII", b"DMMO", 1, 1, 2**32 - 1, 2**32 - 1), "run 0 of 1"),
    ],
)
def test_another_file_is_refused_and_left_alone(tmp_path, contents, complaint):
    (other := tmp_path / "other").write_bytes(contents)
    for use in (list, lambda file: file.append([run_of(1)])):
        with pytest.raises(nnweave.Error, match=f"other: .*{complaint}"):
            use(MinMaxFile(other))
    assert other.read_bytes() == contents


def test_a_write_cut_at_any_byte_loses_no_earlier_run(path):
    before = path.read_bytes()
    MinMaxFile(path).append([run_of(3, operators=5)])
    tail = path.read_bytes()[len(before) :]
    for written in range(len(tail) + 1):
        path.write_bytes(before + tail[:written])
        assert maxima(path) == [0, 1, 2]
        MinMaxFile(path).append([run_of(7)])
        assert maxima(path) == [0, 1, 2, 7]
        assert path.stat().st_size == 12 + 4 * (8 + 4 * RECORD.itemsize)


def test_a_writer_notices_that_the_file_was_replaced(path):
    writer = MinMaxFile(path)
    writer.append([run_of(3)])
    path.unlink()
    MinMaxFile(path).append(run_of(number, operators=7) for number in range(5))
    writer.append([run_of(9)])
    assert maxima(path) == [0, 1, 2, 3, 4, 9]


def append_many(path, first, count, started):
    file = MinMaxFile(path)
    for number in range(first, first + count):
        file.append([run_of(number, operators=1 + number % 700)])
        if number == first + 20:
            started.set()


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_processes_append_at_once_while_one_is_killed(tmp_path):
    path, context = tmp_path / "minmax.bin", multiprocessing.get_context("fork")
    plans = [(0, 200), (200, 200), (400, 200), (1000, 10**4)]
    events = [context.Event() for _ in plans]
    *others, victim = workers = [
        context.Process(target=append_many, args=(path, *plan, event))
        for plan, event in zip(plans, events, strict=True)
    ]
    for worker in workers:
        worker.start()
    events[-1].wait(30)
    os.kill(victim.pid, signal.SIGKILL)
    for worker in workers:
        worker.join(30)
    assert [worker.exitcode for worker in others] == [0, 0, 0]
    found = sorted(maxima(path))
    assert found == [*range(600), *range(1000, 400 + len(found))]
    assert len(found) > 620


@pytest.mark.parametrize("fault", [KeyboardInterrupt, OSError(errno.ENOSPC, "full")])
def test_an_append_that_fails_leaves_the_file_as_it_was(path, fault):
    def runs():
        yield run_of(3, operators=1000)
        raise fault

    before = path.read_bytes()
    for target in path, path.with_name("new.bin"):
        with pytest.raises((KeyboardInterrupt, nnweave.Error)):
            MinMaxFile(target).append(runs())
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_writer_that_waited_for_a_failed_one_starts_the_file_anew(tmp_path, monkeypatch):
    path, flock = tmp_path / "minmax.bin", fcntl.flock

    def get_lock_after_removal(descriptor, operation):
        monkeypatch.undo()
        path.unlink()
        flock(descriptor, operation)

    monkeypatch.setattr(fcntl, "flock", get_lock_after_removal)
    MinMaxFile(path).append([run_of(5)])
    assert maxima(path) == [5]


def test_damaged_files_give_a_model_or_our_error():
    assert {attempt(seed, "builtin") for seed in range(100)} == {True, False}
