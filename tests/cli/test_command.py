"""The command as a user meets it: what it prints, saves and returns."""

import pathlib
import re
import shlex
import signal
import subprocess
import sys

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import fedjax_sim as fs
from fedjax_sim.cli import building, flags, slots
from fedjax_sim.cli import main as entry
from fedjax_sim.core.part import builtin_parts, hints
from fedjax_sim.planning.assembly import assemble
from fedjax_sim.runner.cells import expand
from tests.support import ROOT
from tests.support.problems import SIZES, unequal_clients
from tests.support.results_by_hand import methods, result, step_sizes

pytestmark = pytest.mark.unoptimised

MANUAL = (ROOT / "docs" / "command.md").read_text()
TASK = fs.tasks.RandomQuadratic(num_clients=4, dim=2)
TINY = f"--task='{TASK}' --rounds=8 --devices=1"


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FEDJAX_SIM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    for name in ("JAX_COMPILATION_CACHE_DIR", "JAX_NUM_CPU_DEVICES", "XLA_FLAGS"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def command(capsys):
    def call(line):
        status = entry.main(shlex.split(line))
        return status, *capsys.readouterr()

    return call


def python(code):
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=300)


def test_a_run_is_the_one_that_python_makes_and_its_config_repeats_it(command):
    status, out, err = command(f"run {TINY} --algorithm='FedAvg(lr=0.2)' --seed=3 --out=a")
    expected = fs.run(
        fs.Experiment(task=TASK, algorithm=fs.algorithms.FedAvg(lr=0.2), rounds=8, seed=3), devices=1
    )
    assert (status, err) == (0, "")
    assert out.splitlines()[0].split() == ["round", "0", "2", "4", "6", "8"]
    assert re.search(rf"^gap .* {expected.metrics['gap'][-1]:.4g}$", out, re.MULTILINE)
    assert out.endswith("Saved in a\n")
    np.testing.assert_array_equal(fs.load("a").params, expected.params)

    status, _, err = command("run --config=a --seed=4 --out=a")
    assert status == 2 and "seed was 3 and is now 4" in err and "--overwrite" in err
    assert command("run --config=a --out=a") == (0, out, "")
    assert command("run --config=a/experiment.json --rounds=2 --devices=1 --out=a --overwrite")[0] == 0
    assert fs.load("a").experiment == expected.experiment.replace(rounds=2)


def test_a_diverged_run_is_saved_and_exits_with_3(command):
    status, out, err = command(f"run {TINY} --set=algorithm.lr=1e6 --out=a")
    saved = fs.load("a")
    assert status == 3 and saved.diverged
    assert f"Diverged in round {saved.diverged_round}." in out and "nan" not in out
    assert re.fullmatch(r"warning: The run diverged.*\n", err)


def test_a_sweep_with_diverged_cells_exits_with_0_and_its_config_gives_the_base(command):
    status, out, err = command(f"sweep {TINY} --sweep=algorithm.lr=0.1,1e6 --seeds=3,7 --out=a")
    saved = fs.load("a")
    assert status == 0 and out.startswith(str(saved))
    assert [(r.seed, r.diverged) for r in saved.results] == [(3, False), (7, False), (3, True), (7, True)]
    assert re.fullmatch(r"warning: 2 of 4 runs diverged.*\n", err)
    assert command("run --config=a --devices=1")[1] == command(f"run {TINY}")[1]


def test_the_same_command_with_more_rounds_extends_a_run(command):
    assert command(f"run {TINY} --checkpoint_every=3 --out=a")[0] == 0
    status, out, err = command("run --config=a --rounds=16 --out=a")
    assert (status, err) == (0, "")
    assert out.splitlines()[:-1] == command(f"run {TINY} --rounds=16")[1].splitlines()[:-1]


def test_plot_draws_saved_runs_and_sweeps_side_by_side(command, monkeypatch):
    def saved(figure, file, **_):
        drawn[str(file)] = {line.get_label(): line.get_xydata() for ax in figure.axes for line in ax.lines}

    drawn, one = {}, result([8, 4, 2])
    one.save("runs/a")
    result([9, 3]).save("runs/b")
    step_sizes().save("runs/grid")
    assert command("plot runs/a")[::2] == (0, "")
    assert pathlib.Path("gap.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr(Figure, "savefig", saved)
    status, out, _ = command("plot runs/a runs/b --x=bytes_up --nology --out=figures/both.pdf")
    assert status == 0 and re.search(r"^ +b +10 +3.000 ", out, re.MULTILINE)
    curves = drawn["figures/both.pdf"]
    assert curves["a"].T.tolist() == [one.metrics["bytes_up"].tolist(), [8, 4, 2]]
    assert curves["b"][:, 1].tolist() == [9, 3]
    out = command("plot runs/a runs/grid --hue=experiment,algorithm.lr --band=None --out=figures")[1]
    assert {"a, η = 0.1", "grid, η = 0.01", "grid, η = 0.1", "grid, η = 1"} <= set(drawn["figures/gap.png"])
    assert re.search(rf"^ +a +{one.experiment.algorithm.lr} ", out, re.MULTILINE)
    assert "did you mean 'gap'" in command("plot runs/a --y=gapp")[2]
    assert ".png, .pdf or .svg" in command("plot runs/a --out=a.docx")[2]


def test_table_and_plot_tune_a_saved_sweep_as_python_does(command):
    (runs := methods()).save("a")
    status, out, err = command("table a --best=lr --best=FedProx.mu --format=LaTeX --baseline=FedAvg")
    tuned = ["algorithm.lr", "algorithm.mu"]
    assert (status, out, err) == (0, runs.table(best=tuned, format="latex", baseline="FedAvg") + "\n", "")
    status, out, err = command("plot a --best=algorithm.lr,algorithm.mu --target=0.65 --band=ci --out=a.pdf")
    assert (status, err) == (0, "") and "by rounds to validation accuracy ≥ 0.65" in " ".join(out.split())
    assert b"/FontFile2" in (pdf := pathlib.Path("a.pdf").read_bytes()) and b"/Type3" not in pdf
    for line, advice in [
        ("table a --last=1.5", "a whole number"),
        ("table a --format=tex", "did you mean 'text'"),
        ("table a --best=algorithm.lrr", "did you mean 'algorithm.lr'"),
        ("plot a --last=3", "add --best"),
    ]:
        assert advice in command(line)[2]


def test_an_axis_may_be_for_one_of_the_swept_parts():
    axes = [
        "algorithm=FedAvg,FedProx,FedAdam",
        "FedProx.mu=1,2",
        "algorithm.lr=3",
        "FedAdam.lr,FedAdam.tau=(4,5),",
    ]
    base = fs.Experiment(task=TASK)
    with pytest.raises(fs.InputError, match="in one grid twice"):
        expand(base, building.grids({"sweep": axes}, base), 1)
    cells = expand(base, building.grids({"sweep": [*axes[:3], "FedAdam.lr=0.5,4"]}, base), 1)
    assert [cell.experiment.algorithm for cell in cells] == [
        fs.algorithms.FedAvg(lr=3),
        *(fs.algorithms.FedProx(lr=3, mu=mu) for mu in (1, 2)),
        *(fs.algorithms.FedAdam(lr=lr) for lr in (0.5, 4)),
    ]


def test_a_run_whose_clients_have_test_examples_keeps_and_reports_their_scores(command):
    x, y, clients = unequal_clients()
    np.savez("mine.npz", x=x, y=y, clients=clients, x_test=x, y_test=y, clients_test=clients)
    status, out, err = command("run --data='Npz(path=./mine.npz)' --rounds=3 --devices=1 --out=a")
    assert (status, err) == (0, "")
    pathlib.Path("mine.npz").unlink()
    table = pd.read_csv("a/clients.csv")
    assert table["train_examples"].tolist() == SIZES
    assert table["test_accuracy"].tolist() == pytest.approx(
        fs.load("a").per_client()["test_accuracy"].tolist()
    )
    assert (
        f"worst tenth of the clients have a mean test_accuracy of {table['test_accuracy'].min():.4g}" in out
    )


def test_a_config_keeps_its_precision(command):
    assert command(f"run {TINY} --x64 --out=a")[0] == 0
    assert not jax.config.jax_enable_x64
    assert "float64" in command("run --config=a --devices=1 --out=b")[1]
    assert "float64" not in command("run --config=a --devices=1 --nox64 --out=c")[1]
    assert [fs.load(name).params.dtype for name in "abc"] == [np.float64, np.float64, np.float32]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("rnu", "did you mean 'run'?"),
        ("--rounds=3", "choose from run, sweep, plot, table, list"),
        ("run --algoritm=FedAvg", "did you mean --algorithm?"),
        ("run --eval-every=3", "did you mean --eval_every?"),
        ("run --lr=0.1", "--set=algorithm.lr="),
        ("run --rounds", "Missing value for flag --rounds"),
        ("run --out --rounds=3", "--out has no value"),
        ("run --x64=maybe", "--x64=maybe is neither true nor false"),
        ("run --flagfile=absent", "No such file"),
        ("run --algorithm FedAvg lr=0.1", "'lr=0.1'"),
        ("run --algorithm=FedPorx", "did you mean 'FedProx'?"),
        ("run --algorithm='FedAvg(lrr=1)'", "did you mean 'lr'?"),
        ("run --algorithm='FedAvg(lr=1, lr=2)'", "'lr' is given twice"),
        ("run --algorithm='FedAvg(lr=1/3)'", "lr cannot be '1/3'"),
        ("run --algorithm='FedAvg(0.1)'", "by name"),
        ("run --algorithm='FedAvg(lr=0.1'", "never closed"),
        ("run --algorithm=FedAvg#x", "'FedAvg#x'"),
        ("run --algorithm=", "empty"),
        ("run --algorithm=absent.Mine", "Cannot import absent.Mine"),
        ("run --algorithm=FedCM", "is my_file.FedCM"),
        ("run --algorithm=fedcm.py:FedCM", "write fedcm.FedCM"),
        ("run --algorithm=fedcm.py", "write fedcm.MyClass"),
        ("run --data='My patients (2).XLSX'", 'Table(path="My patients (2).XLSX", label='),
        ("run --algorithm=Adam", "write --set=algorithm.optimizer=Adam"),
        ("run --model=Dirichlet", "write --partition=Dirichlet"),
        ("run --model=flax.linen.Dense", "Cannot make Dense"),
        ("run --metrics={n:norm}", "import path"),
        ("run --task=RandomQuadratic --data=Digits", "RandomQuadratic has no data slot"),
        ("run --task=Regression", "error: --task: Regression needs the argument data"),
        ("run --task=Regression --data=Digitz", "error: --data: There is no part 'Digitz'"),
        ("run --task=Regression --data=a.csv", "error: --data: A table needs its label"),
        ("run --set=algorithm.lr", "give a path and ="),
        ("run --set=algorithm.optimzer='Adam(b1=0)'", "did you mean 'algorithm.optimizer'?"),
        ("run --sweep=seed=1,2", "fedjax-sim sweep"),
        ("run --seeds=2", "fedjax-sim sweep"),
        ("run --overwrite", "add --out"),
        ("run --config=absent", "absent does not exist"),
        (f"run {TINY} --lanes=0", "--lanes cannot be '0'"),
        (f"run {TINY} --participation=Uniform", "cohort"),
        ("sweep", "nothing to vary"),
        ("sweep --seeds=0", "--seeds cannot be '0'"),
        ("sweep --sweep=algorithm.lrr=1,2", "did you mean 'algorithm.lr'?"),
        ("sweep --sweep=rounds,seed=1,2", "write each entry as (rounds, seed)"),
        ("sweep --sweep=rounds=1 --sweep=rounds=2", "twice"),
        ("sweep --sweep=rounds=[]", "at least one value"),
        ("sweep --sweep=rounds=1 --sweep=or", "on each side"),
        ("sweep --sweep=algorithm=FedAvg,FedProx --set=algorithm.lr=1", "--sweep=algorithm.lr=1"),
        ("run --checkpoint_every=5", "add --out"),
        ("run --checkpoint_every=0 --out=a", "--checkpoint_every cannot be '0'"),
        ("run --y=gap", "use `fedjax-sim plot`"),
        ("plot", "name saved folders"),
        ("plot absent", "absent does not exist"),
        ("plot a --rounds=3", "does not apply to plot"),
        ("run --task=RandomQuadratic --validation_fraction=0.2", "use --task=Classification or"),
        ("table", "name saved folders"),
        ("table a --hue=experiment", "does not apply to table"),
        ("table a --out=a.tex", "> FILE"),
        ("sweep --seeds=2 --format=latex", "use `fedjax-sim table`"),
        ("sweep --sweep=algorithm=FedAvg,Scaffold --sweep=FedProx.mu=1,2", "add FedProx to one"),
        ("sweep --sweep=algorithm=FedAvg,FedProx --sweep=FedProx.muu=1,2", "did you mean 'algorithm.mu'?"),
        ("list fedagv", "did you mean 'FedAvg'?"),
        ("list --rounds=3", "does not apply to list"),
    ],
)
def test_bad_input_gets_one_line_with_the_fix(command, line, advice):
    status, out, err = command(line)
    assert (status, out) == (2, "")
    assert re.fullmatch(r"error: .*\n", err) and advice in err


def test_help_and_the_manual_have_every_flag(command):
    status, out, _ = command("run --help")
    assert status == 0 and command("")[1] == out
    for name in [*slots.flag_paths(), *flags.OPTIONS, *flags.PLOT_OPTIONS, *flags.TABLE_OPTIONS]:
        assert re.search(rf"^  --(no|\[no\])?{name}\b", out, re.MULTILINE)
    for name in [*slots.TASK_FLAGS, *flags.OPTIONS, *flags.PLOT_OPTIONS, *flags.TABLE_OPTIONS]:
        assert re.search(rf"`--(no)?{name}\b", MANUAL)


def test_list_shows_every_part_and_argument(command):
    everything = command("list")[1]
    for cls in set(builtin_parts()) - {fs.Experiment}:
        slot = command(f"list {cls.module}")[1]
        assert slot in everything and f"\n  {cls.__name__}(" in slot
        in_full = command(f"list {cls.__name__.lower()}")[1]
        assert all(name in slot and f"\n  {name}" in in_full for name in hints(cls))
    assert "Dirichlet" not in command("list algorithm")[1]


def test_a_part_in_full_has_what_its_bases_say(command):
    out = " ".join(command("list FedProx")[1].split())
    assert "FedAvg on F_k(w)" in out and "mu=0.01" in out
    assert "lr=0.1 the clients' step size" in out
    assert "server_optimizer=SGD() takes minus the mean update" in out


def test_the_manuals_commands_describe_runs_that_fit_together(command, monkeypatch):
    """The runs are checked and saved as usual, but one tiny result stands in for their training."""
    stand_in = fs.run(fs.Experiment(task=TASK, rounds=1), devices=1)
    counts = []

    def checked(experiment, grid=None, seeds=1, out=None):
        cells = expand(experiment, grid, seeds)
        counts.append(len(cells))
        for cell in cells:
            assemble(cell.experiment, cell.experiment.task.problem())
        if out:
            monkeypatch.setattr(stand_in, "_experiment", experiment)
            stand_in.save(out)
        return stand_in

    monkeypatch.setattr(entry, "run", checked)
    monkeypatch.setattr(entry, "sweep", checked)
    pathlib.Path("my_file.py").write_text(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1])
    script = "".join(re.findall(r"```sh\n(.*?)```", MANUAL, re.DOTALL)).replace("\\\n", "")
    path_before = list(sys.path)
    for line in re.findall(r"^fedjax-sim ([^#\n]*)", script, re.MULTILINE):
        assert command(line)[::2] == (0, ""), line
    del sys.modules["my_file"]
    assert counts == [1, 24, 1, 4, 2, 3, 3, 1, 1]
    assert sys.path == path_before
    assert "--trust_code" in command("run --config=runs/own")[2]


def test_ctrl_c_during_the_imports_is_quiet_and_afterwards_is_the_commands():
    start = "import signal, sys, fedjax_sim_command\n"
    interrupt = (
        "lambda event, of: event == 'import' and of[0] == 'jax' and signal.raise_signal(signal.SIGINT)"
    )
    start += "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    early = python(f"{start}sys.addaudithook({interrupt})\nfedjax_sim_command.main()")
    assert (early.returncode, early.stderr) == (-signal.SIGINT, "")
    restored = "assert signal.getsignal(signal.SIGINT) is signal.default_int_handler"
    late = python(f"{start}sys.argv = ['', 'list']\nassert fedjax_sim_command.main() == 0\n{restored}")
    assert (late.returncode, late.stderr) == (0, "")


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, 143)])
def test_ctrl_c_and_sigterm_keep_the_rounds_done(number, status):
    # A process that is started in the background ignores SIGINT, and so would its child.
    start = (
        "import runpy, signal; signal.signal(signal.SIGINT, signal.default_int_handler); "
        "runpy.run_module('fedjax_sim', run_name='__main__')"
    )
    argv = shlex.split(f"run {TINY} --rounds=2e9 --progress --out=a")
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", start, *argv], **pipes) as child:
        try:
            # The bar appears once Ctrl-C is taken as a request to stop, and the run would take hours.
            seen = b""
            while b"round/s" not in seen and (more := child.stderr.read1()):
                seen += more
            child.send_signal(number)
            out, err = child.communicate(timeout=300)
        finally:
            child.kill()
    assert child.returncode == status, seen + err
    saved = fs.load("a")
    assert saved.status == "interrupted" and saved.metrics["round"][-1] == saved.rounds_done > 0
    assert b"warning: Interrupted after round" in err and b"Traceback" not in err
    assert out.endswith(b"Saved in a\n")


def test_list_into_a_closed_pipe_is_quiet_and_leaves_jax_absl_pandas_and_matplotlib_alone():
    # XLA_FLAGS has its way only if `list` started no backend, and if the command then respects it.
    done = python(
        "import os, sys, absl.flags, jax\n"
        "from fedjax_sim.cli import flags, main, slots\n"
        "reader, writer = os.pipe(); os.close(reader); os.dup2(writer, 1)\n"
        "assert main.main(['list']) == 0 and main.main(['list', 'FedAvg']) == 0\n"
        "assert not {*flags.OPTIONS, *slots.flag_paths()} & set(absl.flags.FLAGS)\n"
        "assert not {'pandas', 'matplotlib'} & set(sys.modules)\n"
        "os.environ['XLA_FLAGS'] = '--xla_force_host_platform_device_count=11'\n"
        "with main.configured_jax(None, False): assert jax.device_count('cpu') == 11\n"
    )
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.skipif(not pathlib.Path("/dev/full").exists(), reason="needs /dev/full")
def test_output_that_cannot_be_written_gets_one_line(command, monkeypatch):
    with pathlib.Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        status, _, err = command("list")
    assert status == 2 and re.fullmatch(r"error: Cannot write the output .*\n", err)


def test_a_fresh_process_uses_the_cores_and_reads_its_programs_back_quietly():
    done = python(
        "import jax\n"
        "from fedjax_sim.cli.main import main\n"
        "from fedjax_sim.engine.layout import cpu_cores\n"
        f"argv, events = {shlex.split(f'run {TINY}')}, []\n"
        "assert main(argv) == 0 and jax.device_count('cpu') == min(8, cpu_cores())\n"
        "jax.clear_caches()\n"
        "jax.monitoring.register_event_listener(lambda name, **_: events.append(name.split('/')[-1]))\n"
        "assert main([*argv, '--set=algorithm.lr=0.3', '--rounds=9', '--seed=1']) == 0\n"
        "assert 'cache_hits' in events and 'cache_misses' not in events, events\n"
    )
    assert (done.returncode, done.stderr) == (0, "")


def compile_something(cache=True):
    with entry.configured_jax(None, cache):
        return jax.jit(lambda x: x + 1)(1)


def test_the_cache_can_be_turned_off_or_moved(tmp_path):
    compile_something(cache=False)
    assert not (tmp_path / "cache").exists()
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "theirs"))
    try:
        compile_something()
    finally:
        jax.config.update("jax_compilation_cache_dir", None)
    assert list(tmp_path.glob("theirs/*-cache")) and not (tmp_path / "cache").exists()


@pytest.mark.parametrize("joining", ["--distributed", "--coordinator=127.0.0.1:1 --num_processes=2"])
def test_several_hosts_use_only_a_cache_that_the_user_names(command, monkeypatch, tmp_path, joining):
    def connect(**_):
        raise fs.InputError(f"cache {jax.config.values['jax_enable_compilation_cache']}")

    monkeypatch.setattr(entry.hosts, "connect_hosts", connect)
    assert "cache False" in command(f"run {TINY} {joining}")[2]
    jax.config.update("jax_compilation_cache_dir", str(tmp_path / "shared"))
    try:
        assert "cache True" in command(f"run {TINY} {joining}")[2]
    finally:
        jax.config.update("jax_compilation_cache_dir", None)


@pytest.mark.filterwarnings("error")
def test_a_damaged_or_unwritable_cache_is_harmless(tmp_path, monkeypatch):
    compile_something()
    (program,) = tmp_path.glob("cache/compiled/*-cache")
    program.write_bytes(b"cut short")
    assert compile_something() == 2
    monkeypatch.setenv("FEDJAX_SIM_CACHE", str(program))
    assert compile_something() == 2


def test_the_cache_is_trimmed_to_what_was_used_last(tmp_path, monkeypatch):
    """`d` was stored with no limit, and so has no time of use."""
    folder = tmp_path / "cache" / "compiled"
    folder.mkdir(parents=True)
    for name in ["notes.txt", "a-cache", "b-cache", "c-cache", "d-cache"]:
        (folder / name).write_bytes(bytes(10**6))
    for used, name in enumerate("bca", 1):
        (folder / f"{name}-atime").write_bytes(used.to_bytes(8, "little"))
    monkeypatch.setattr(entry, "MAX_CACHE_BYTES", 2_500_000)
    compile_something()
    assert sorted(file.name for file in folder.glob("?-cache")) == ["a-cache", "c-cache"]
    assert len(list(folder.glob("jit_*-cache"))) == 1 and (folder / "notes.txt").exists()


def test_a_device_count_that_the_user_fixed_is_kept(monkeypatch):
    calls = []
    monkeypatch.setattr(entry, "use_cpu_cores", lambda: calls.append("called"))
    compile_something(cache=False)
    assert calls == [] and jax.device_count("cpu") == 4
