"""Parallel work, cancelling and file locks."""

import threading

import pytest

from nightrig.concurrency import cancellable, file_lock, in_background, in_parallel, try_lock, wait_for
from nightrig.errors import Cancelled


def test_parallel_work_keeps_its_order_and_its_limit():
    three_at_once, slots = threading.Barrier(3, timeout=60), threading.Semaphore(3)

    def work(number):
        assert slots.acquire(blocking=False)
        three_at_once.wait()
        slots.release()
        return -number

    assert in_parallel(work, range(9), 3) == [-number for number in range(9)]
    assert in_parallel(work, [], 0) == []


def test_an_error_is_raised_only_after_all_work_has_ended():
    done = []

    def work(number):
        done.append(number)
        if number % 2:
            raise ValueError(number)

    with pytest.raises(ValueError, match="1"):
        in_parallel(work, range(6), 2)
    assert sorted(done) == list(range(6))


def test_a_cancel_does_not_wait_for_a_blocked_call_and_starts_no_other():
    cancel, release, started = threading.Event(), threading.Event(), []
    with pytest.raises(Cancelled):
        cancellable(lambda: (cancel.set(), release.wait()), cancel)
    with pytest.raises(Cancelled):
        cancellable(lambda: started.append(True), cancel)
    release.set()
    assert started == []


def test_work_that_ends_within_the_grace_period_gives_its_result():
    cancel = threading.Event()
    cancel.set()
    assert wait_for(in_background(lambda: threading.Event().wait(0.2) or "done"), cancel, 60) == "done"


@pytest.mark.parametrize("name", ["new/file.lock", "."])
def test_a_file_or_a_folder_has_one_holder(tmp_path, name):
    path, cancel, waits = tmp_path / name, threading.Event(), []
    with file_lock(path):
        with try_lock(path) as descriptor:
            assert descriptor is None
        threading.Timer(0.2, cancel.set).start()
        with pytest.raises(Cancelled), file_lock(path, cancel, lambda: waits.append(True)):
            pass
    assert waits == [True]
    with try_lock(path) as descriptor:
        assert descriptor is not None
