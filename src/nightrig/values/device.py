"""Defines a device profile, `images/NAME.yaml`. Its texts are templates that may use the job's axes."""

from typing import Annotated, Literal

from msgspec import Meta

from nightrig.errors import ConfigError
from nightrig.values.base import Seconds, Value, doc
from nightrig.values.suite import Env


class Backend(Value, frozen=True):
    """Describes an out-of-tree torch backend: a published wheel where one fits, or else a source build."""

    package: Annotated[str, doc("The distribution's name.")] = ""
    module: Annotated[str, doc("The module that registers the device.")] = ""
    git: Annotated[str, doc("Its repository, for a torch that no release fits.")] = ""
    ref: Annotated[str, doc("A branch, tag or commit of `git`.")] = ""
    path: Annotated[str, doc("A source folder, relative to matrix.yaml or to the built-in files.")] = ""
    build: Annotated[str, doc("A bash command, run in the source, that leaves a wheel in dist/.")] = ""
    build_requires: Annotated[tuple[str, ...], doc("Requirements of that command.")] = ()
    source_torch: Annotated[str, doc("The torch versions that the source accepts, as a specifier.")] = ""
    skip_submodules: Annotated[
        tuple[str, ...], doc("Submodules that `build` does not read; not inherited with a new `build`.")
    ] = ()

    def source_accepts(self, torch: str) -> bool:
        """Returns whether the source can be built against this release of torch."""
        from packaging.specifiers import InvalidSpecifier, SpecifierSet

        try:
            return bool(self.source_torch) and SpecifierSet(self.source_torch).contains(torch, True)
        except InvalidSpecifier:
            raise ConfigError(
                f"source_torch: {self.source_torch!r} is not a specifier such as >=2.13"
            ) from None


class Contract(Value, frozen=True):
    """Says how to load and observe a backend that does not behave like `torch.cuda`.

    The code is Python. It runs in the job, and sees `torch` and the names that `load` defines.
    """

    load: Annotated[str, doc("A module, or code, that follows `import torch`. Empty for an entry point.")] = (
        ""
    )
    synchronize: Annotated[str, doc("Code that waits until the device has done its work.")] = ""
    use_counter: Annotated[str, doc("An expression whose number grows when the device is used.")] = ""
    use_function: Annotated[str, doc("The dotted name of a function that every use of the device calls.")] = (
        ""
    )
    fallback_warning: Annotated[
        str, doc("A regular expression for the warning of a CPU fallback; its group is the operator.")
    ] = ""
    fallback_counts: Annotated[
        str, doc("An expression that maps each operator to the number of its CPU fallbacks so far.")
    ] = ""
    unsupported: Annotated[str, doc("A regular expression for the error of a missing operator.")] = ""


class Release(Value, frozen=True):
    """Holds one row of a vendor's compatibility table."""

    when: Annotated[dict[str, str], doc("Axis values, such as the toolkit's version.")]
    torch: Annotated[dict[str, str], doc("For each torch release, the backend version that fits.")]
    note: Annotated[str, doc("A warning for jobs that use this row.")] = ""


class Reading(Value, frozen=True):
    """Says how to read a fact about the host from a file or from a command's output."""

    file: Annotated[str, doc("A file to read; `{chip}` stands for the chip's id.")] = ""
    command: Annotated[
        tuple[str, ...], doc("`{chip}` stands for the chip's id. With `file`, it runs if that is missing.")
    ] = ()
    pattern: Annotated[str, doc("A regular expression; its first group is the value.")] = r"(\S+)"


class Access(Value, frozen=True):
    """Says how this host reaches the chips. It comes only from local files, and is never locked."""

    node: Annotated[str, doc("Each chip's device node; `{chip}` stands for its id.")] = ""
    chips: Annotated[Reading | None, doc("Lists the chips' ids, where nodes do not.")] = None
    chip_count: Annotated[int, Meta(ge=0), doc("The number of chips, for a device that has no node.")] = 0
    simulated_chips: Annotated[int, Meta(ge=0), doc("The same as `chip_count`.")] = 0
    uuid: Annotated[Reading | None, doc("A chip's UUID, by which a scheduler may name it.")] = None
    chips_per_module: Annotated[str, doc("How many neighbouring chips form one module.")] = "1"
    busy: Annotated[Reading | None, doc("Matches while another program uses a chip.")] = None
    busy_timeout: Annotated[Seconds, doc("How long a job waits for chips that other programs use.")] = 600
    unhealthy: Annotated[Reading | None, doc("Matches when a chip is faulty.")] = None
    driver: Annotated[Reading | None, doc("The driver's version.")] = None
    status: Annotated[tuple[str, ...], doc("A command whose output is kept as evidence.")] = ()
    status_format: Annotated[
        Literal["", "npu-smi"], doc("Also read busy and unhealthy chips from that command's tables.")
    ] = ""
    visible: Annotated[str, doc("The variable that selects chips.")] = ""
    port_variable: Annotated[str, doc("The variable that names the first port of the collectives.")] = ""
    nodes: Annotated[tuple[str, ...], doc("Device nodes that every container needs.")] = ()
    optional_nodes: Annotated[tuple[str, ...], doc("Nodes or globs, given where they exist.")] = ()
    mounts: Annotated[tuple[str, ...], doc("Host paths, mounted read-only at the same place.")] = ()
    optional_mounts: Annotated[tuple[str, ...], doc("Paths or globs, mounted where they exist.")] = ()
    groups: Annotated[tuple[str, ...], doc("Host groups that the container's user joins.")] = ()
    gpus: Annotated[bool, doc("Ask the engine for the chips, as `docker run --gpus` does.")] = False
    security_opt: Annotated[tuple[str, ...], doc("The engine's security options for containers.")] = ()
    resource: Annotated[str, doc("The Kubernetes resource, such as nvidia.com/gpu.")] = ""
    runner_labels: Annotated[tuple[str, ...], doc("GitHub runner labels for this device.")] = ()
    runner_container: Annotated[bool, doc("Run GitHub jobs in a job container of the base image.")] = False
    missing: Annotated[str, doc("What to do when the host has no such device.")] = ""

    @property
    def fixed_chips(self) -> int:
        """Returns the number of chips that every host has, or 0 if they must be looked for."""
        return self.chip_count or self.simulated_chips

    @property
    def module_size(self) -> int:
        """Returns `chips_per_module` as a number. It is text so that it can be a template."""
        if not (self.chips_per_module.isdecimal() and int(self.chips_per_module)):
            raise ConfigError(f"host.chips_per_module is {self.chips_per_module!r}: write 1 or more")
        return int(self.chips_per_module)


class Device(Value, frozen=True):
    extends: Annotated[str, doc("Another profile, whose settings this one starts from.")] = ""
    type: Annotated[str, doc("torch's device type.")] = ""
    description: Annotated[str, doc("One line on the device.")] = ""
    simulated: Annotated[bool, doc("Label its results as simulated, and never take it as the host's.")] = (
        False
    )
    axes: Annotated[dict[str, str], doc("This device's own axes, and `python`, with their defaults.")] = {}
    variant: Annotated[str, doc("The folder of PyTorch's index: cpu, cu130, ...")] = "cpu"
    default_index: Annotated[
        tuple[str, ...], doc("Variants of a release that may come from a wheelhouse or PyPI; `*` is any.")
    ] = ()
    base_image: Annotated[str, doc("The image on which containers are built.")] = ""
    template: Annotated[str, doc("The Dockerfile template, in images/.")] = "Dockerfile.j2"
    package_manager: Annotated[str, doc("apt or yum.")] = "apt"
    system: Annotated[tuple[str, ...], doc("System packages for every job.")] = ()
    install: Annotated[tuple[str, ...], doc("Requirements for every job.")] = ()
    activate: Annotated[tuple[str, ...], doc("Scripts sourced before every build step and test.")] = ()
    env: Annotated[Env, doc("Variables for every job, and for the backend's build.")] = {}
    cpu_env: Annotated[Env, doc("Variables that hide the accelerator, for a rerun on the CPU.")] = {}
    backend: Backend | None = None
    contract: Contract = Contract()
    releases: Annotated[tuple[Release, ...], doc("The vendor's compatibility table.")] = ()
    toolkit: Annotated[str, doc("A bash command that prints the toolkit's version inside the job.")] = ""
    log_variable: Annotated[str, doc("The variable that names the folder of the device's own logs.")] = ""
    fatal: Annotated[tuple[str, ...], doc("Error text after which a process cannot use the device.")] = ()
    host: Access = Access()
