import contextlib
import os
import queue
import random
import stat
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from msgspec.structs import replace

from nightrig.devices import leases
from nightrig.devices.leases import Leases
from nightrig.errors import Cancelled, InfrastructureError
from nightrig.values.device import Access
from support.ascend import AscendHost

PATIENCE = 60


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("NIGHTRIG_LEASES", str(tmp_path / "leases"))
    monkeypatch.setattr(leases, "_RECHECK", 0.05)
    return tmp_path / "leases"


def sim(chips, device_ids=None):
    return Leases("sim", Access(simulated_chips=chips), device_ids)


def at_once(source, count=1):
    return source.hold(count, threading.Event(), pytest.fail)


class Waiter:
    """Asks for chips in a thread, and keeps them until it is told to end."""

    def __init__(self, source, count=1):
        self.cancel = threading.Event()
        self.news = queue.Queue()
        self.thread = threading.Thread(target=self._hold, args=(source, count), daemon=True)
        self.thread.start()

    def _hold(self, source, count):
        try:
            with source.hold(count, self.cancel, self.news.put) as chips:
                self.news.put(chips)
                self.cancel.wait()
        except (Cancelled, InfrastructureError) as error:
            self.news.put(error)

    def next(self):
        return self.news.get(timeout=PATIENCE)

    def end(self):
        self.cancel.set()
        self.thread.join(PATIENCE)


@contextlib.contextmanager
def other_process(chips, count):
    program = f"""if True:
        import sys, threading
        from nightrig.devices.leases import Leases
        from nightrig.values.device import Access
        with Leases("sim", Access(simulated_chips={chips})).hold({count}, threading.Event(), print) as chips:
            print(*chips)
            sys.stdin.read()
    """
    command = [sys.executable, "-uc", program]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def test_chips_are_given_in_order_and_returned():
    with at_once(sim(12), 9) as first, at_once(sim(12), 3) as second:
        assert (first, second) == (tuple("012345678"), ("9", "10", "11"))
    with pytest.raises(KeyError), at_once(sim(12), 12):
        raise KeyError
    with at_once(sim(12, ["7", "3"]), 2) as chips:
        assert chips == ("3", "7")


def test_the_cpu_needs_no_lease(folder):
    cpu = Leases("cpu", Access())
    with at_once(cpu) as chips:
        assert chips == cpu.usable() == ()
    assert not folder.exists()


def test_no_chip_is_leased_twice_under_load():
    held, guard = set(), threading.Lock()

    def work(seed):
        draw = random.Random(seed)
        count = draw.choice([1, 1, 1, 2, 4])
        with sim(4).hold(count, threading.Event(), lambda text: None) as chips:
            with guard:
                assert len(chips) == count
                assert held.isdisjoint(chips)
                held.update(chips)
            time.sleep(draw.random() / 500)
            with guard:
                held.difference_update(chips)

    with ThreadPoolExecutor(12) as pool:
        assert len(list(pool.map(work, range(150), timeout=PATIENCE))) == 150


def test_a_large_request_is_not_overtaken():
    with at_once(sim(3)):
        large = Waiter(sim(3, ["0", "1"]), 2)
        assert large.next() == "waiting for 2 sim chips"
        with at_once(sim(3)) as unwanted:
            assert unwanted == ("2",)
            small = Waiter(sim(3, ["0", "1"]))
            assert small.next() == "waiting for 1 sim chip"
    assert large.next() == ("0", "1")
    assert small.news.empty()
    large.end()
    assert small.next() in {("0",), ("1",)}
    small.end()


def test_a_cancelled_request_leaves_the_line():
    with at_once(sim(2)):
        waiter = Waiter(sim(2), 2)
        assert waiter.next() == "waiting for 2 sim chips"
        waiter.end()
        assert isinstance(waiter.next(), Cancelled)
        with at_once(sim(2)) as chips:
            assert chips == ("1",)


def test_a_killed_process_gives_up_its_chips_and_its_place(folder):
    with other_process(2, 1) as holder:
        assert holder.stdout.readline() == "0\n"
        with other_process(2, 2) as ahead:
            assert ahead.stdout.readline() == "waiting for 2 sim chips\n"
            first = Waiter(sim(2))
            assert first.next() == "waiting for 1 sim chip"
        assert first.next() == ("1",)
        second = Waiter(sim(2))
        assert second.next() == "waiting for 1 sim chip"
    assert second.next() == ("0",)
    first.end()
    second.end()
    assert not list(folder.glob("*/request-*"))


def test_any_user_can_lock_what_another_made(folder):
    before = os.umask(0o077)
    try:
        with at_once(sim(1)):
            modes = {
                (path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in [folder, *folder.rglob("*")]
            }
    finally:
        os.umask(before)
    assert modes == {(True, 0o1777), (False, 0o644)}


def test_an_unusable_folder_is_explained(folder):
    folder.touch()
    with pytest.raises(InfrastructureError, match="set NIGHTRIG_LEASES"), at_once(sim(1)):
        pass


def test_profiles_of_one_hardware_share_leases(tmp_path):
    access = AscendHost(tmp_path).device.host
    with at_once(Leases("npu", access)), at_once(Leases("my-npu", access)) as chips:
        assert chips == ("1",)


def test_a_schedulers_choice_of_chips_is_kept(tmp_path, monkeypatch):
    access = AscendHost(tmp_path).device.host
    monkeypatch.setenv("ASCEND_RT_VISIBLE_DEVICES", "3,2")
    assert Leases("npu", access).usable() == ("2", "3")
    assert Leases("npu", access, ["0"]).usable() == ("0",)


def test_troubled_chips_are_passed_over(tmp_path):
    host = AscendHost(tmp_path)
    npu = Leases("npu", host.device.host)
    host.report(health={0: "Alarm"}, processes={1: 77})
    with at_once(npu) as chips:
        assert chips == ("2",)
        host.report(health={0: "Alarm"}, processes={1: 77, 2: 78})
        assert npu.usable() == ("2", "3")


def test_a_request_that_cannot_be_met_fails_at_once(tmp_path):
    host = AscendHost(tmp_path)
    npu = Leases("npu", host.device.host)
    with pytest.raises(InfrastructureError, match="needs 5 npu chips, and 4 can be used"), at_once(npu, 5):
        pass
    with at_once(npu):
        host.report(health={3: "Alarm"})
        with pytest.raises(InfrastructureError, match=r"3 can be used here \(chip 3"), at_once(npu, 4):
            pass


def test_waiting_for_another_program_blocks_nobody(tmp_path):
    host = AscendHost(tmp_path, chips=(0, 1))
    npu = Leases("npu", host.device.host)
    host.report(processes={1: 77})
    both = Waiter(npu, 2)
    assert both.next() == "waiting for 2 npu chips (chip 1 is in use by process 77)"
    with at_once(npu) as chips:
        assert chips == ("0",)
    host.report()
    while isinstance(news := both.next(), str):
        pass
    assert news == ("0", "1")
    both.end()


def test_waiting_for_another_program_has_an_end(tmp_path):
    host = AscendHost(tmp_path, chips=(0,))
    host.report(processes={0: 77})
    npu = Leases("npu", replace(host.device.host, busy_timeout=0.2))
    with (
        pytest.raises(InfrastructureError, match=r"gave up .* chip 0 is in use by process 77"),
        npu.hold(1, threading.Event(), print),
    ):
        pass
