"""What the agent is told for one attempt at a lock."""

from nightrig.templates import suite_for
from nightrig.values.attempt import Order, Selection
from nightrig.values.host import Cores
from nightrig.values.lock import Lock
from nightrig.values.suite import Command, Suite


def effective_suite(lock: Lock, on_cpu: bool = False) -> Suite:
    if on_cpu:
        return suite_for(lock.suite, "cpu", lock.settings | {"device": "cpu"})
    return suite_for(lock.suite, lock.device.type, lock.settings)


def order_for(lock: Lock, name: str, selection: Selection, cores: Cores, on_cpu: bool = False) -> Order:
    """`on_cpu` keeps the lock's packages, hides the accelerator, and takes the suite's CPU settings."""
    suite, device = effective_suite(lock, on_cpu), lock.device
    commands = {key: Command(c) if isinstance(c, str) else c for key, c in (suite.commands or {}).items()}
    return Order(
        attempt=name,
        pytest=suite.pytest,
        unittest=suite.unittest,
        commands=None if suite.commands is None else commands,
        setup=suite.setup,
        cwd=suite.cwd,
        env=device.env | suite.env | (device.cpu_env if on_cpu else {}),
        expect=suite.expect,
        timeout=suite.timeout,
        retries=suite.retries,
        max_crashes=suite.max_crashes,
        selection=selection,
        seed=lock.seed,
        torch=lock.torch,
        constraints=tuple(
            f"{w.name}=={w.version}" for w in lock.wheels if w.layer == "torch" and not w.built
        ),
        device="cpu" if on_cpu else device.type,
        backend=device.backend.module if device.backend and not on_cpu else "",
        toolkit=device.toolkit,
        log_variable=device.log_variable,
        fatal=() if on_cpu else device.fatal,
        cores=cores,
    )
