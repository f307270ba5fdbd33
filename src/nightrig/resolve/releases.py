"""Lists a package's releases and puts one of them into a lock, for `bisect`."""

from msgspec.structs import replace
from packaging.version import Version

from nightrig.cache import Cache
from nightrig.cache.uv import Unsolvable
from nightrig.errors import ConfigError
from nightrig.resolve.memo import Memo
from nightrig.resolve.relock import requirements_of, with_requirements
from nightrig.resolve.solver import Solver, SolveRequest
from nightrig.resolve.target import Target
from nightrig.resolve.torch_index import TorchIndex
from nightrig.values.lock import Lock

_PYPI = "https://pypi.org/simple"


def releases_between(lock: Lock, name: str, start: str, end: str, cache: Cache) -> list[str]:
    """Returns the versions with a wheel for the lock's platform, from `start` towards `end`, without the two.

    Pre-releases, such as dated development builds, count only if one of the two ends is one.
    """
    memo, target = Memo(cache), Target.of(lock.settings)
    places = cache.solver.sources(lock.indexes.default)
    urls = [] if places.no_index else [places.index or _PYPI, *places.extra]
    # The empty URL stands for the wheelhouses.
    listed = {version for url in ("", *urls) for version in TorchIndex(memo, target, url).wheels(name)}
    low, high = sorted(map(Version, (start, end)))
    wanted = (v for v in listed if low.is_prerelease or high.is_prerelease or not v.is_prerelease)
    return [str(v) for v in sorted(wanted, reverse=Version(start) == high) if low < v < high]


def with_release(lock: Lock, name: str, version: str, cache: Cache) -> Lock:
    """Returns the lock with this version of one of its packages.

    Packages that it requires are added if the lock lacks them. No other package changes its version.
    """
    old = next((w for w in lock.wheels if w.name == name and w.layer not in ("tools", "build")), None)
    if old is None or old.built or old.commit:
        raise ConfigError(f"the job has no release of {name}: name a package of its lock.json")
    solver, line = Solver(Memo(cache), Target.of(lock.settings), lock.indexes.default), f"{name}=={version}"
    try:
        (link,) = solver.solve(SolveRequest((line,), ("--no-deps", "--only-binary=:all:")), line, [])
    except Unsolvable as error:
        raise ConfigError(f"{line} cannot be installed: {error}") from None
    new = solver.lock(link, old.layer)
    lock = replace(lock, wheels=tuple(new if wheel is old else wheel for wheel in lock.wheels), image="")
    needs = requirements_of(new, lock, cache)
    missing = [str(needs[each]) for each in needs if each not in lock.packages]
    return with_requirements(lock, missing, cache, lambda text: None) if missing else lock
