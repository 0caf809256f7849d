"""Availability from a table: how it is read, and who is then called when."""

import numpy as np
import pandas as pd
import pytest

import fedjax_sim as fs
from fedjax_sim.fleets import Fleet, Trace
from fedjax_sim.planning import traces
from fedjax_sim.runner.batching import Planner
from tests.support.problems import assert_same_results

pytestmark = [pytest.mark.unoptimised, pytest.mark.filterwarnings("ignore::fedjax_sim.SimulationWarning")]

CLIENTS, LENGTH = 8, 200
RNG = np.random.default_rng(0)
STARTS = RNG.integers(5, LENGTH - 12, 40)
ROWS = pd.DataFrame(
    {"client": RNG.integers(7, size=40), "start": STARTS, "end": STARTS + RNG.integers(12, size=40)}
)
BASE = fs.Experiment(task=fs.tasks.RandomQuadratic(num_clients=CLIENTS, dim=2), rounds=150)
HEADER = "client,start,end\n"


def traced(path=ROWS, base=BASE, **more):
    return base.replace(fleet=Fleet(seconds_per_step=1.5, availability=Trace(path=path, **more)))


def there(time):
    return sorted(set(ROWS["client"][(ROWS["start"] <= time) & (time < ROWS["end"])]))


@pytest.mark.parametrize("after", ["repeat", "away"])
def test_rounds_call_those_who_are_there_and_wait_for_the_next_to_come(after):
    now, wanted, starts = 0.0, [], ROWS["start"][ROWS["start"] < ROWS["end"]]
    for this_round in range(1, BASE.rounds + 1):
        within = now % LENGTH if after == "repeat" else now
        wanted += [(this_round, client, now) for client in there(within)]
        coming = [*starts[starts > within], LENGTH + starts.min() if after == "repeat" else within]
        now += 1.5 if there(within) else min(coming[:-1] or coming) - within
    experiment = traced(length=LENGTH, after=after)
    assert sorted(fs.timeline(experiment)[["round", "client", "start"]].itertuples(False, None)) == wanted
    assert (now > LENGTH) == (after == "repeat")


@pytest.mark.parametrize(
    "protocol",
    [
        fs.protocols.Asynchronous(concurrency=3, buffer=2),
        fs.protocols.Tiered(tiers=2),
        fs.protocols.Hierarchical(edges=2, edge_rounds=1),
        fs.protocols.Gossip(),
    ],
    ids=lambda protocol: type(protocol).__name__,
)
def test_every_protocol_starts_turns_only_within_the_trace_and_finishes_them_after_its_end(protocol):
    turns = fs.timeline(traced(after="away").replace(protocol=protocol, rounds=400))
    assert all(
        client in there(start + 1e-3) for client, start in zip(turns["client"], turns["start"], strict=True)
    )
    assert len(turns) > 40
    assert turns["start"].max() >= ROWS["start"][ROWS["start"] < ROWS["end"]].max() - 1.5
    assert set(turns["fate"]) == {"reported"}


def test_a_folder_goes_on_from_a_moved_file_and_notices_a_changed_one(tmp_path):
    first, moved, out = tmp_path / "first.csv", tmp_path / "moved.csv", tmp_path / "run"
    ROWS.to_csv(first, index=False)
    fs.run(traced(first).replace(rounds=70, eval_every=10), out=out, devices=1)
    ROWS[::-1].to_csv(moved)
    longer = fs.run(traced(moved).replace(eval_every=10), out=out, devices=1)
    assert_same_results(longer, fs.run(traced().replace(eval_every=10), devices=1), 0)
    assert longer.metrics["time"][-1] == fs.timeline(traced())["end"].max()
    assert "1 of the 8 clients are never there in the trace." in longer.notes
    ROWS.assign(client=ROWS["client"] + 1).to_csv(moved)
    with pytest.raises(fs.InputError, match=r"contents of fleet\.availability\.path have changed"):
        fs.run(traced(moved).replace(eval_every=10), out=out)


def stretches(source, folder, base=BASE, **more):
    """The (client, start, end) that a run would hold, from a DataFrame or a file's text."""
    if isinstance(source, str):
        (folder / "trace.csv").write_text(source, "utf-8")
        source = folder / "trace.csv"
    held = traces.bound_trace(
        Trace(path=source, **more), base.task, base.task.problem().population.num_clients
    ).availability
    return np.column_stack([held.owners[::2], held.edges.reshape(-1, 2) * held.tick]).tolist()


DAY = 86_400
DATED = pd.DataFrame(
    {
        "client": [0, 1],
        "start": ["2024-02-01 23:00", "2024-02-02 00:00"],
        "end": ["2024-02-02 13:30", "2024-02-13 00:00"],
    }
).astype({"start": "datetime64[ns]", "end": "datetime64[ns]"})
SINCE = DATED.assign(**{name: DATED[name] - DATED["start"][0] for name in ("start", "end")})


@pytest.mark.parametrize(
    ("source", "more"),
    [
        (DATED, {}),
        (SINCE, {}),
        (DATED.assign(**{name: DATED[name].dt.tz_localize("Asia/Tokyo") for name in ("start", "end")}), {}),
        ("Phones\n\nEND;Start;Client;note\n52200,0;0;0;a\n\n954000;3600;1.0;b\n", {}),
        (HEADER + "0,0,40000\n0,30000,52200\n0,1,2\n1,3600,5000\n1,5000,954000\n2,9,9\n", {}),
        (HEADER + "0,1700000000,1700052200\n1,1700003600,1700954000\n", {"origin": 1.7e9}),
        (
            HEADER
            + "0,2024-02-01T23:00:00Z,2024-02-02T14:30+01:00\n1,2024-02-01T19:00-0500,2024-02-13 0:00 UTC\n",
            {},
        ),
        (HEADER + "0,01.02.2024 23:00,02.02.2024 13:30\n1,02.02.2024,13.02.2024\n", {}),
        (HEADER + "0,2/1/24 11:00 PM,2/2/24 1:30 pm\n1,2/2/24 12:00 AM,2/13/24\n", {}),
        (HEADER + '0,"Thu, 1 Feb 2024 23:00",2 February 2024 13:30\n1,"Feb 2, 2024",13-Feb-2024\n', {}),
        (
            HEADER + "0,1/2/24 9:00,2/2/24 13:30\n1,2/2/24,13/2/24\n",
            {"origin": "1/2/24 23:00", "date_order": "dmy"},
        ),
        ("0,0,52200\n1,3600,1e9\n", {"names": ["id", "start", "end"], "client": "id", "length": 954_000}),
    ],
)
def test_other_spellings_of_one_trace(source, more, tmp_path):
    assert stretches(source, tmp_path, **more) == [[0, 0, 52_200], [1, 3600, 3600 + 11 * DAY]]


def test_ids_are_the_datas_own_and_may_name_held_out_clients(tmp_path):
    table = pd.DataFrame(
        {"x": np.arange(8) / 3, "y": [0, 1] * 4, "id": np.repeat(["007", "7", "b", "north"], 2)}
    )
    data = fs.data.Table(path=table, label="y", client="id", split_by="client", test_fraction=0.25)
    base = fs.Experiment(task=fs.tasks.Classification(data=data))
    starts = {"north": 1, "7": 2, "b": 3, "007": 4}
    text = HEADER + "".join(f"{id},{start},8\n" for id, start in starts.items())
    ids = base.task.dataset().client_ids.tolist()
    assert stretches(text, tmp_path, base) == [[k, starts[id], 8] for k, id in enumerate(ids)]
    with pytest.raises(fs.InputError, match=r"Row 2 .* 'North', which the task lacks; did you mean 'north'"):
        stretches(text.replace("north", "North"), tmp_path, base)


def test_tasks_of_one_call_each_find_their_own_clients():
    def task(ids):
        data = fs.data.Arrays(x=np.arange(4.0)[:, None], y=np.arange(4.0), clients=np.repeat(ids, 2))
        return fs.tasks.Regression(data=data)

    rows = pd.DataFrame({"client": ["b"], "start": [0], "end": [9]})
    planner = Planner()
    for ids in ["a", "b"], ["b", "c"]:
        plan = planner.plan(0, traced(rows, fs.Experiment(task=task(ids))), None).shared.plan
        assert plan.devices.availability.owners.tolist() == [ids.index("b")] * 2


@pytest.mark.parametrize(
    ("rows", "more", "message"),
    [
        (
            "0,01/02/2024,03/02/2024",
            {},
            "Row 2 .* 01 February 2024 or 02 January 2024; pass date_order='DMY'",
        ),
        ("0,13/02/24,14/02/24", {}, "date_order='DMY' or date_order='YMD'"),
        ("0,13/02/2024,14/02/2024\n1,02/15/2024,16/02/2024", {}, "Row 3 .* no date in the order DMY"),
        ("0,13/02/2024,14/02/2024", {"date_order": "MDY"}, "no date in the order MDY"),
        ("0,2024-02-01,2024-02-30", {}, "'2024-02-30' in the column 'end'"),
        ("0,2024-02-01 10:00,2024-02-02 10:00Z", {}, "a date with a time zone, where the first"),
        ("0,2024-02-01,60", {}, "a number of seconds, where the first"),
        ("0,2024-02-01,2024-02-02", {"origin": 0}, "origin is 0.0, a number of seconds"),
        ("0,08:00,09:00", {}, "'08:00' in the column 'start', which is no time"),
        ("0,0,inf", {}, "which is no time"),
        ("0,0,5\n1,3,", {}, "Row 3 .* has no time in the column 'end'"),
        (",0,5", {}, "has no client id"),
        ("0,0,5\n1,5,4", {}, "Row 3 .* ends before it starts"),
        ("0,1700000000000,1700000060000", {}, "looks like a timestamp"),
        ("0,45323.33,45323.73", {}, "number for a day"),
        ("0,0,1e13", {}, "write its times as seconds"),
        ("0,3,3", {}, "no client that trains is ever there"),
        ("0,0,5", {"origin": 9}, "no client that trains is ever there"),
        ("1,0,5\n8,0,5", {}, "Row 3 .* number them from 0 to 7"),
        ("0,0,5", {"end": "stop"}, r"has no column 'stop'.* Trace\(end=...\)"),
        ("0,0,5", {"end": "Start"}, "three columns"),
        ("0,0,5", {"encoding": "utf-9"}, "no encoding"),
        ("0,0,5", {"by_label": True}, "no argument .by_label."),
        ("0,0,5\n" * 4, {}, "4 rows, above the limit of 3"),
    ],
)
def test_a_bad_trace_is_refused_with_the_cause(rows, more, message, tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "MAX_ROWS", 3)
    with pytest.raises(fs.InputError, match=message):
        stretches(HEADER + rows + "\n", tmp_path, **more)
