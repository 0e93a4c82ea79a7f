import json
import subprocess
import sys

import pandas as pd
import pytest

from ssdl_fastai.all import InputError, load_results, run_study, write_phantoms
from ssdl_fastai.study import running as study_module
from ssdl_fastai.study.plan import plan_study

STUDY = """
collection = "index.csv"
seeds = 3
methods = ["supervised", "mixmatch-pbc"]
filters = ["none", "true-share"]

[settings]
backbone = "test_resnet"
weights = "none"
size = 32
epochs = 2
steps_per_epoch = 3

[[task]]
name = "=a|b $x"
classes = { opacity = "north/opacity", normal = "north/normal" }
labels = 10
mix = [20, 80]
test = 12
pool = 20
foreign = "east/normal"
contamination = [0, 0.5]
"""
N_RUNS = 3 * (1 + 2 * 2)  # the two conditions share their supervised runs


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("collection")
    tables = [write_phantoms(folder, 30, 25, size=64), write_phantoms(folder, 12, 0, "east", 100, size=64)]
    pd.concat(tables).to_csv(folder / "index.csv", index=False)
    (folder / "study.toml").write_text(STUDY)
    return folder


@pytest.fixture(scope="module")
def serial(data):
    return run_study(data / "study.toml", data / "serial", workers=1)


def assert_same(found, serial):
    pd.testing.assert_frame_equal(
        found.results.drop(columns="seconds"), serial.results.drop(columns="seconds"), check_exact=True
    )
    assert found.curves.equals(serial.curves)


def records(out):
    return {file.name: file.read_bytes() for file in out.glob("runs/*.json")}


def edited(tmp_path, *changes):
    text = STUDY
    for old, new in changes:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / "edited.toml").write_text(text)
    return tmp_path / "edited.toml"


def test_the_results_and_what_follows_from_them(data, serial):
    results, out = serial.results, data / "serial"
    assert len(results) == 18 and len(records(out)) == N_RUNS
    assert set(results["status"]) == {"ok"} and set(results["steps"]) == {6}
    assert ((results["tp"] + results["tn"]) / 12 == results["accuracy"]).all()
    assert (results["optimistic_best_epoch_accuracy"] >= results["accuracy"]).all()
    assert set(results.query("filter == 'true-share' and contamination == 0.5")["pool_used"]) == {10}

    gain = serial.gains().query("contamination == 0 and filter == 'none' and against_method == 'supervised'").iloc[0]
    means = results.query("contamination == 0 and filter == 'none'").groupby("method")["balanced_accuracy"].mean()
    assert gain["gain"] == pytest.approx(means["mixmatch-pbc"] - means["supervised"])
    assert gain["pairs"] == 3 and gain["p_holm"] >= gain["p"] >= 0.25

    assert len(list(out.glob("tables/*"))) == 6 and len(list(out.glob("figures/*.png"))) == 4
    assert "'=a|b" in (out / "results.csv").read_text() and r"a\|b" in (out / "tables/summary.md").read_text()
    pd.testing.assert_frame_equal(load_results(out).results, results, check_dtype=False, rtol=1e-5)


DIES_AFTER_THREE_RUNS = """
import os, signal
from ssdl_fastai.cli import main
from ssdl_fastai.study import running

def write_then_die(path, content, write=running.write_atomically):
    write(path, content)
    if path.parent.name == "runs" and len(list(path.parent.glob("*.json"))) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

running.write_atomically = write_then_die
main()
"""


def test_a_killed_study_resumes_without_repeating_a_run(data, serial, tmp_path, ssdl):
    command = ["study", data / "study.toml", "--out", tmp_path, "--no-figures", "--workers"]
    subprocess.run([sys.executable, "-c", DIES_AFTER_THREE_RUNS, *command, "2"], stderr=subprocess.DEVNULL, timeout=300)
    assert len(before := records(tmp_path)) == 3
    done = ssdl(*command, 1)
    assert done.status == 0 and f"{len(before)} already finished" in done.err
    assert before.items() < records(tmp_path).items()
    assert_same(run_study(data / "study.toml", tmp_path, figures=False), serial)


def test_dask_with_a_killed_worker_equals_serial(data, serial, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    real, killed = study_module.write_atomically, []

    def write_then_kill(path, content):
        real(path, content)
        if len(records(tmp_path)) == 3 and not killed:
            killed.append(sum(map(len, client.processing().values())))
            worker.kill()
            cluster.scale(1)  # its successor is a thread here, which need not import everything again

    monkeypatch.setattr(study_module, "write_atomically", write_then_kill)
    local = {"protocol": "tcp", "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=0, threads_per_worker=1, processes=False, **local) as cluster,
        cluster.get_client() as client,
    ):
        options = [
            "--nthreads=1",
            "--no-nanny",
            "--no-dashboard",
            "--host=127.0.0.1",
            f"--local-directory={tmp_path / 'dask'}",
        ]
        command = [sys.executable, "-m", "distributed.cli.dask_worker", cluster.scheduler_address, *options]
        worker = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        try:
            client.wait_for_workers(1, timeout=120)
            found = run_study(data / "study.toml", tmp_path, scheduler=cluster.scheduler_address, figures=False)
            assert len(client.nthreads()) == 1 and killed[0] > 0
        finally:
            worker.kill()
            worker.wait()
    assert_same(found, serial)


def test_a_changed_setting_or_image_never_reuses_a_run(data, tmp_path):
    def keys(*changes):
        return {run.key for _, run in plan_study(edited(tmp_path, *changes), data)}

    plan = plan_study(data / "study.toml")
    plain, run = {run.key for _, run in plan}, plan[0][1]
    for change in (("epochs = 2", "epochs = 3"), ("size = 32", "size = 32\ngamma = 1"), ("test = 12", "test = 14")):
        assert not plain & keys(change)
    assert plain < keys(("seeds = 3", "seeds = 4"), ("=a|b", "renamed"))
    content = (file := run.split["file"][0]).read_bytes()
    try:
        file.write_bytes(content + b"\0")
        assert run.key not in keys()
    finally:
        file.write_bytes(content)


def test_a_failed_run_is_recorded_and_tried_again(phantoms, tmp_path, ssdl):
    (late := tmp_path / "late.png").write_text("not yet an image")
    rows = pd.concat([phantoms.labelled.assign(role="labelled"), phantoms.test.assign(role="test")])
    broken = pd.DataFrame({"file": [late], "label": "normal", "role": "labelled", "seed": 0})
    pd.concat([broken, rows.assign(seed=0), rows.assign(seed=1)]).to_csv(tmp_path / "splits.csv", index=False)
    settings = 'settings = { backbone = "test_resnet", weights = "none", size = 32, epochs = 1 }'
    (tmp_path / "s.toml").write_text(f'methods = "supervised"\n{settings}\n[[task]]\nsplits = "splits.csv"')
    command = ["study", tmp_path / "s.toml", "--out", tmp_path / "out", "--no-figures", "--workers", 1]
    assert ssdl(*command).status == 1
    results = load_results(tmp_path / "out").results
    assert results["status"].tolist() == ["failed", "ok"] and "late.png" in results["error"][0]
    assert "1 already finished, 1 to do" in ssdl(*command).err
    late.write_bytes(phantoms.pool[0].read_bytes())
    assert ssdl(*command).status == 0


def test_a_study_in_which_every_run_fails(data, tmp_path, ssdl):
    done = ssdl(
        "study",
        edited(tmp_path, ("test_resnet", "resnet19")),
        "--data",
        data,
        "--out",
        tmp_path / "out",
        "--workers",
        1,
    )
    assert done.status == 1 and "Unknown backbone" in done.err
    assert set(load_results(tmp_path / "out").results["status"]) == {"failed"}


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("seeds", "seed", "Did you mean 'seeds'"),
        ("contamination", "contamnation", "Did you mean 'contamination'"),
        ("epochs", "epoch", "Did you mean 'epochs'"),
        ("mixmatch-pbc", "mixmatch_pbc", "Did you mean 'mixmatch-pbc'"),
        ("true-share", "otsuu", "Did you mean 'otsu'"),
        ("north/opacity", "north/opacty", "Did you mean 'north/opacity'"),
        ("labels = 10", 'labels = "10"', "labels must be a whole number"),
        ("labels = 10", "labels = 10\nseeds = 2", "top of the file"),
        ("[0, 0.5]", "[0, 50]", "from 0 to 1"),
        ("[20, 80]", "[20, 40, 40]", "one share for each class"),
        ("test = 12", "test = 500", "Ask for fewer"),
        ("seeds = 3", "seeds = 90000", "number of runs"),
    ],
)
def test_a_bad_study_is_refused_before_it_runs(old, new, cause, data, tmp_path):
    with pytest.raises(InputError, match=cause):
        run_study(edited(tmp_path, (old, new)), tmp_path / "out", data)
    assert not (tmp_path / "out").exists()


def test_other_peoples_results_are_not_overwritten(data, tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(InputError, match="not a study's"):
        run_study(data / "study.toml", tmp_path)
    (tmp_path / "study.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(InputError, match="later release"):
        run_study(data / "study.toml", tmp_path)
