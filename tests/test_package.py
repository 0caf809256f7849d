"""The package as a whole: its public names, what importing it does, and which way its imports point."""

import ast
import graphlib
import pathlib
import subprocess
import sys

import fedjax_sim
from tests.support import ROOT, surface

PACKAGE = pathlib.Path(fedjax_sim.__file__).parent
# A module may import from its own entry and from earlier layers.
LAYERS = [
    ["core"],
    ["engine", "data", "models", "schedules", "optimizers", "participation", "fleets", "topologies"],
    ["partitions", "algorithms"],
    ["round"],
    ["aggregators", "attacks", "compression", "privacy", "transport", "protocols"],
    ["tasks"],
    ["features"],
    ["experiment"],
    ["planning"],
    ["fitted", "storage"],
    ["results"],
    ["runner"],
    ["functional"],
    ["theory"],
    ["cli"],
]


def imports():
    """The modules that each of ours imports, also in functions and for annotations alone."""
    files = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
    }

    def imported(path):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "fedjax_sim":
                for alias in node.names:
                    name = f"{node.module}.{alias.name}".removeprefix("fedjax_sim.")
                    yield name if name in files else name.rpartition(".")[0]

    return {module: set(imported(path)) for module, path in files.items() if not module.startswith("__")}


def test_imports_point_to_earlier_layers():
    depth = {entry: number for number, layer in enumerate(LAYERS) for entry in layer}
    for module, imported in imports().items():
        entry, others = module.partition(".")[0], {name.partition(".")[0] for name in imported}
        later = {other for other in others - {entry} if depth[other] >= depth[entry]}
        assert not later, f"{module} imports {later}"


def test_imports_make_no_circle():
    graphlib.TopologicalSorter(imports()).prepare()  # Raises with the circle, if there is one.


def test_results_leave_computing_to_others():
    for module, imported in imports().items():
        if module.startswith("results"):
            assert not {name.partition(".")[0] for name in imported} & {"engine", "round", "planning"}, module


def test_no_test_module_imports_another():
    for file in (ROOT / "tests").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("tests"):
                assert node.module.startswith("tests.support"), file


def test_the_public_names_and_flags_are_the_listed_ones():
    listed, found = set(surface.FILE.read_text("utf-8").splitlines()), set(surface.lines())
    assert not listed - found, "users' programs may rely on these; an argument may only be added"
    assert not found - listed, (
        "these would be kept for good; if they should be, run python -m tests.support.surface"
    )


def test_importing_changes_no_setting_and_starts_no_backend():
    program = """
import sys, jax
before = dict(jax.config.values)
import fedjax_sim as fs
assert all(jax.config.values[name] == value for name, value in before.items())
assert not {"pandas", "matplotlib.pyplot", "sklearn", "networkx"} & set(sys.modules)
fs.Experiment(task=fs.tasks.RandomQuadratic())
jax.config.update("jax_num_cpu_devices", 3)  # Raises once a backend has started.
made = fs.use_cpu_cores(cap=2)
assert made == fs.use_cpu_cores(cap=2) == jax.local_device_count("cpu") <= 2
"""
    subprocess.run([sys.executable, "-c", program], check=True, cwd=PACKAGE.parent)
