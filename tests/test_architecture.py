"""The rules of docs/architecture.md, checked on the import statements."""

import ast
import graphlib
import sys
from collections import defaultdict

import pytest

from nightrig.paths import PACKAGE
from nightrig.runtime import RUNTIMES, runtime_class

SHARED = {
    "nightrig",
    "values",
    "errors",
    "paths",
    "concurrency",
    "retry",
    "masking",
    "templates",
    "cache",
    "devices",
}
SHARED_WITH_THE_AGENT = {
    "nightrig.agent.junit",
    "nightrig.agent.keywords",
    "nightrig.agent.matching",
    "nightrig.agent.crashes.cores",
}
AGENT_MIRRORS = {"nightrig.agent.order", "nightrig.agent.events"}
ALSO = {
    "runtime": {"prepare"},
    # Baselines and triage rules are YAML files too.
    "judge": {"config"},
}
JOINERS = {"flow", "repro", "explain", "doctor", "cli", "__main__"}


def module_name(file):
    return ".".join(file.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")


FILES = {module_name(file): file for file in PACKAGE.rglob("*.py")}


def imports(module):
    """Late imports count too; those only for type checking do not."""
    package = module if FILES[module].name == "__init__.py" else module.rpartition(".")[0]
    nodes = [ast.parse(FILES[module].read_bytes())]
    while nodes:
        node = nodes.pop()
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            above = package.rsplit(".", node.level - 1)[0] if node.level else ""
            base = ".".join(filter(None, [above, node.module]))
            yield from (name if (name := f"{base}.{alias.name}") in FILES else base for alias in node.names)
        elif not (isinstance(node, ast.If) and "TYPE_CHECKING" in ast.unparse(node.test)):
            nodes += ast.iter_child_nodes(node)


GRAPH = {module: set(imports(module)) - {module} for module in FILES}


def part(module):
    return [*module.split(".")[1:], "nightrig"][0]


def own(module):
    return {name for name in GRAPH[module] if name in FILES}


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({module: own(module) for module in GRAPH}).static_order()
    assert set(order) == set(FILES)


def test_stages_do_not_import_each_other():
    crossings = [
        (module, name)
        for module in GRAPH
        for name in own(module)
        if part(module) not in JOINERS
        and part(name) not in {part(module), "agent", *SHARED, *ALSO.get(part(module), ())}
    ]
    assert crossings == []


@pytest.mark.parametrize("inside", ["agent", "parity"])
def test_what_runs_in_the_job_imports_nothing_of_the_orchestrator(inside):
    used = {part(name) for module in GRAPH if part(module) == inside for name in own(module)}
    assert used <= {"nightrig", "agent", inside}


def test_the_orchestrator_imports_only_the_agent_s_shared_modules():
    used = {name for module in GRAPH if part(module) not in ("agent", "parity") for name in own(module)}
    assert {name for name in used if part(name) == "agent"} <= SHARED_WITH_THE_AGENT


def test_no_two_public_classes_share_a_name():
    """The agent cannot import `values`, so it repeats some of those classes under the same names."""
    homes = defaultdict(list)
    for module, file in FILES.items():
        for node in ast.parse(file.read_bytes()).body:
            if isinstance(node, ast.ClassDef) and not node.name.startswith("_"):
                homes[node.name].append(module)
    repeated = {name: sorted(modules) for name, modules in homes.items() if len(modules) > 1}
    mirrors = {
        name for name, modules in repeated.items() if modules[0] in AGENT_MIRRORS and len(modules) == 2
    }
    assert {name: repeated[name] for name in repeated.keys() - mirrors} == {}


def test_the_agent_installs_nothing():
    used = {name.split(".")[0] for module in GRAPH if part(module) == "agent" for name in GRAPH[module]}
    its_subjects = {"pytest", "_pytest", "pluggy", "torch", "nightrig", "nightrig_startup"}
    assert used - sys.stdlib_module_names <= its_subjects


@pytest.mark.parametrize("library", ["docker", "boto3", "kubernetes"])
def test_one_module_imports_each_heavy_client(library):
    assert (
        len([module for module, names in GRAPH.items() if library in {n.split(".")[0] for n in names}]) == 1
    )


def test_nothing_outside_the_runtime_package_compares_a_runtimes_name():
    """Other packages ask what a runtime can do, so that a new runtime needs no change in them."""
    found = [
        (module, node.lineno)
        for module, file in FILES.items()
        if part(module) != "runtime"
        for use in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(use, ast.Compare | ast.Dict | ast.MatchValue)
        for node in ast.walk(use)
        if (isinstance(node, ast.Constant) and node.value in RUNTIMES)
        or (isinstance(node, ast.Name) and node.id in ("PREFERRED", "FALLBACK"))
    ]
    assert found == []


@pytest.mark.parametrize("name", RUNTIMES)
def test_each_runtime_in_the_table_is_complete(name):
    kind = runtime_class(name)
    assert kind.name == name
    assert not kind.__abstractmethods__
    assert kind.repro_runtime in ("", *RUNTIMES)
