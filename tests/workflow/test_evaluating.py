import shutil
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
from bs4 import BeautifulSoup
from PIL import Image, ImageDraw

from ssdl_fastai.all import InputError, evaluate, predict, train, write_phantoms

STORED = Path(__file__).parent.parent / "stored"
QUICK = {"backbone": "test_resnet", "weights": "none", "size": 64, "filter": "none", "altered": 0}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    labelled, pool, test = (
        write_phantoms(root / f"set{seed}", 6, 6, first_seed=seed, size=64) for seed in (0, 100, 200)
    )
    run = train(labelled, pool, test, out=root / "run", **QUICK)
    return SimpleNamespace(labelled=labelled, pool=pool, test=test, run=run, folder=run.folder)


def said(found):
    return dict(line.split(": ", 1) for line in found.report.verdict)


def test_it_scores_as_train_does(made, tmp_path):
    found = evaluate(made.folder / "model", made.test, out=tmp_path)
    written = pd.read_csv(tmp_path / "metrics.csv")
    assert list(written) == ["group", "metric", "value", "low", "high", "images"] and set(written["group"]) == {"all"}
    pd.testing.assert_frame_equal(written.drop(columns="group"), pd.read_csv(made.folder / "test-metrics.csv"))
    assert (tmp_path / "predictions.csv").read_bytes() == (made.folder / "test-predictions.csv").read_bytes()
    assert "Leaks" not in said(found) and "on its own test set" in said(found)["Ranking and threshold"]


def test_what_training_saw_does_not_count(made, tmp_path):
    test, pool, labelled = made.test.copy(), made.pool, made.labelled
    for row, source in ((0, labelled), (1, pool)):
        Image.open(source["file"][0]).resize((96, 96)).save(copy := tmp_path / f"{row}.jpg", quality=95)
        test.loc[row, "file"] = copy
    test.loc[2:3, "patient"] = labelled["patient"][1].upper(), pool["patient"][1]
    found = evaluate(made.folder, test, out=tmp_path / "out")
    assert found.predictions["excluded"][:5].tolist() == [
        "a copy of a labelled image",
        "a copy of an image in the training pool",
        "of a patient in the labelled set",
        "of a patient in the training pool",
        "",
    ]
    assert found.metrics["images"][0] == 8

    nothing = evaluate(made.folder, pool, out=tmp_path / "out")
    assert nothing.metrics.empty and "Nothing could be scored" in nothing.report.page


def test_a_renamed_project_and_moved_files_leak_nothing(tmp_path):
    labelled, pool = (write_phantoms(tmp_path / f"a/{seed}", 2, 2, first_seed=seed, size=64) for seed in (0, 100))
    train(labelled, pool["file"], out=tmp_path / "a/run", **QUICK)
    (tmp_path / "a").rename(tmp_path / "b")
    (tmp_path / "b/100").rename(tmp_path / "sorted")
    found = evaluate(tmp_path / "b/run", tmp_path / "sorted", out=tmp_path / "out")
    assert (found.predictions["excluded"] != "").all() and "4 training images no longer" in said(found)["Leaks"]


def test_a_model_alone_says_that_it_could_not_check(made, tmp_path):
    shutil.copytree(made.folder / "model", tmp_path / "model")
    for run in (tmp_path / "model", made.run.classifier, STORED / "model-format-1", STORED / "model-format-2"):
        found = evaluate(run, made.labelled[4:8], out=tmp_path / "out")
        assert "could not be checked" in said(found)["Leaks"] and "played no part" not in found.report.page


def test_the_runs_own_column_names_are_tried(made, tmp_path):
    made.labelled.rename(columns={"patient": "MRN", "label": "Finding"}).to_csv(tmp_path / "a.csv")
    train(tmp_path / "a.csv", out=tmp_path / "run", columns={"patient": "MRN", "label": "Finding"}, **QUICK)
    made.test.assign(MRN=[*made.labelled["patient"][:2], *"abcdefghij"]).drop(columns="patient").to_csv(
        tmp_path / "b.csv"
    )
    assert evaluate(tmp_path / "run", tmp_path / "b.csv", out=tmp_path / "out").metrics["images"][0] == 10


def test_groups_and_predictive_values_through_the_command(made, tmp_path, ssdl):
    views = ["<b>AP</b>", "PA", " pa", ""] * 3
    made.test.assign(View=views).to_csv(sheet := tmp_path / "test.csv", index=False)
    done = ssdl("evaluate", made.folder, sheet, "--by", "view", "--prevalence", "opacity=5%", "--out", tmp_path / "out")
    assert done.status == 0 and "Groups: " in done.out
    metrics = pd.read_csv(tmp_path / "out/metrics.csv").set_index(["group", "metric"])
    assert sorted(metrics.xs("AUC", level=1)["images"]) == [3, 3, 6, 12]
    found, cleared = (metrics["value"]["all", f"recall {name}"] for name in ("opacity", "normal"))
    expected = 0.05 * found / (0.05 * found + 0.95 * (1 - cleared))
    assert metrics["value"]["all", "PPV opacity at 5%"] == pytest.approx(expected, rel=1e-4)
    page = BeautifulSoup((tmp_path / "out/report.html").read_bytes(), "html.parser")
    assert "view=<b>AP</b>" in page.select_one("#groups").text and not page.select("#training")


def test_refusals_write_nothing(made, tmp_path):
    before = (made.folder / "report.html").read_bytes()
    wrong = made.test.replace("opacity", "opacty")
    for labelled, options, message in [
        (made.test, {"by": "ward"}, "no column 'ward'"),
        (made.test["file"][0].parent.parent, {"by": "ward"}, "no column 'ward'"),
        (wrong, {}, "Did you mean 'opacity'"),
        (made.test, {"sensitivity": {"opacity": 0.9}}, "needs 9 or more"),
        (made.test, {"out": made.folder}, "report.html exists"),
    ]:
        with pytest.raises(InputError, match=message):
            evaluate(made.folder, labelled, **{"out": tmp_path / "out"} | options)
    assert not (tmp_path / "out").exists() and (made.folder / "report.html").read_bytes() == before


def test_without_a_test_set_there_is_an_estimate(made, tmp_path):
    run = train(made.labelled, made.pool, out=tmp_path, **QUICK)
    assert run.metrics is None and run.estimate["images"][0] == 12 and "Cross-validation" in run.report.verdict[1]
    assert pd.read_csv(tmp_path / "cross-validation.csv")["value"].tolist() == pytest.approx(
        run.estimate["value"], abs=1e-5
    )
    assert run.classifier.validation == made.run.classifier.validation  # so the test set played no part in it


def test_the_estimate_does_not_believe_made_up_labels(tmp_path):
    """Each patient has two near-identical films, which a split by image would score as skill."""
    first, second = (write_phantoms(tmp_path / name, 16, 0, size=64) for name in "ab")
    for row, file in enumerate(second["file"]):
        lower = Image.open(first["file"][row])
        lower.paste(Image.open(first["file"][(row + 2) % 16]).crop((0, 40, 64, 64)), (0, 40))
        lower.save(file)
    table = pd.concat([first, second]).assign(label=["a", "b", "b", "a"] * 8)
    estimate = train(table, out=tmp_path / "run", **QUICK).estimate.iloc[0]
    assert estimate["low"] < 0.5 and estimate["high"] - estimate["low"] > 0.35


def test_a_marker_is_named_and_masking_cures_it(tmp_path):
    labelled, test = (write_phantoms(tmp_path / f"{n}", n, n, first_seed=100 * n, size=128) for n in (4, 12))
    both = pd.concat([labelled, test])
    for file in both["file"][both["label"] == "opacity"]:
        ImageDraw.Draw(image := Image.open(file)).rectangle((0, 0, 50, 9), fill=255)
        image.save(file)
    fooled = train(labelled, test=test, out=tmp_path / "fooled", **QUICK)
    border = next(line for line in fooled.report.verdict if "The border alone" in line)
    assert border.startswith("A grave") and "top left" in border and "This model leans on it" in border
    assert "--mask-border" in border and BeautifulSoup(fooled.report.page, "html.parser").select("#shortcuts img")

    cured = train(labelled, test=test, out=tmp_path / "cured", mask_border=True, **QUICK)
    assert not any("The border alone" in line and "This model leans" in line for line in cured.report.verdict)
    clean = write_phantoms(tmp_path / "clean", 12, 12, first_seed=1200, size=128)
    moved = [
        (predict(run.folder, test["file"])["p_opacity"] - predict(run.folder, clean["file"])["p_opacity"]).abs().max()
        for run in (fooled, cured)
    ]
    assert moved[1] < 0.03 < 0.2 < moved[0]
