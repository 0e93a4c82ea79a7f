import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

from ssdl_fastai.all import (
    InputError,
    calibrate,
    evaluate,
    export_onnx,
    load_as_learner,
    predict,
    to_pixels,
    train,
    write_phantoms,
)
from ssdl_fastai.head.conformal import operating_points
from ssdl_fastai.head.decisions import choose_point

STORED = Path(__file__).parent.parent / "stored"
QUICK = {"backbone": "resnet18", "weights": "none", "size": 64, "filter": "none", "altered": 0, "precision": "float32"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("made")
    north = write_phantoms(root / "north", 8, 4, size=64)
    site, new = (write_phantoms(root / f"east{seed}", 9, 9, "east", seed, 64) for seed in (100, 200))
    train(north, out=root / "run", **QUICK)
    options = {"sensitivity": {"Opacity": 0.9}, "prevalence": {"opacity": 0.1}}
    calibrate(root / "run", site, new["file"][7:11], out=root / "east", **options)
    return SimpleNamespace(north=north, site=site, new=new, run=root / "run", east=root / "east")


@pytest.mark.parametrize(("positives", "wanted"), [(4, 0.8), (9, 0.9), (19, 0.95), (25, 0.9), (500, 0.99)])
def test_a_promise_is_the_least_that_is_enough(positives, wanted):
    truth = np.repeat([0, 1], [10, positives])
    points = operating_points(truth, softmax(np.random.default_rng(0).normal(size=(len(truth), 2)), axis=1))[1]
    assert wanted - 1e-9 <= choose_point(points, "a", wanted).sensitivity[0] < wanted + 1 / (positives + 1)
    assert len(points) <= 200
    with pytest.raises(InputError, match=f"rests on {positives}"):
        choose_point(points, "a", positives / (positives + 1) + 1e-4)


def test_too_few_positives_are_refused_with_the_number(made, tmp_path, ssdl):
    done = ssdl("predict", made.run, made.north["file"][0], "--sensitivity", "opacity=0.9")
    assert done.status == 1 and "needs 9 or more" in done.err and "at most 80%" in done.err
    done = ssdl("predict", made.run, made.north["file"][0], "--sensitivity", "opacity=80%")
    assert done.status == 0 and "a specificity of" in done.err and done.err.count("95% interval") == 2
    with pytest.raises(InputError, match="needs 19 or more"):
        calibrate(made.run, made.site, out=tmp_path / "out", sensitivity={"opacity": 0.95})
    assert not (tmp_path / "out").exists()


def test_the_site_becomes_familiar_and_the_old_one_stays_so(made):
    before, after, at_home = (
        predict(run, table["file"])
        for run, table in ((made.run, made.new), (made.east, made.new), (made.east, made.north))
    )
    assert (before["status"] == "unfamiliar").all() and (after["status"] == "ok").all()
    assert (at_home["status"] == "ok").sum() >= (predict(made.run, made.north["file"])["status"] == "ok").sum() > 9
    assert before["p_opacity"].corr(after["p_opacity"], method="spearman") == pytest.approx(1)


def test_everything_uses_the_operating_point(made, tmp_path, capsys):
    onnxruntime = pytest.importorskip("onnxruntime")
    both = pd.concat([made.site, made.new], ignore_index=True)
    table = predict(made.east, both["file"])
    assert "10% opacity" in (said := capsys.readouterr().err) and "sensitivity for opacity of 90%" in said
    assert (table["label"][9:18] == "opacity").all()  # the lowest of the nine set the threshold
    assert ((table["label"] == "opacity") != (table["p_opacity"] > 0.5)).any()

    found = evaluate(made.east, pd.concat([both, made.north]), out=tmp_path / "out")
    assert found.predictions["label"][:36].tolist() == table["label"].tolist() and found.metrics["images"][0] == 14
    assert found.metrics["metric"].str.contains("PPV opacity at 10%").any() and "promises to find 90%" in str(found)

    learn = load_as_learner(made.east, both)
    assert [learn.dls.vocab[number] for number in learn.get_preds(with_decoded=True)[2]] == table["label"].tolist()

    session = onnxruntime.InferenceSession(export_onnx(made.east, tmp_path / "model.onnx"))
    images = np.stack([to_pixels(file, 64) / 255 for file in made.new["file"]])
    probabilities, labels = session.run(None, {"images": images})
    threshold = json.loads(session.get_modelmeta().custom_metadata_map["operating_point"])["probability"]
    assert probabilities[:, 1] == pytest.approx(table["p_opacity"][18:].to_numpy(), abs=1e-4)
    assert labels.tolist() == (probabilities[:, 1] >= threshold).tolist()


def test_the_model_folder_names_nobody(made):
    text = (made.east / "model/model.json").read_text(encoding="utf-8")
    assert sorted(file.name for file in (made.east / "model").iterdir()) == ["model.json", "model.safetensors"]
    assert "phantom" not in text and ".png" not in text and str(made.east.parent) not in text


def test_training_images_cannot_calibrate(made, tmp_path):
    with pytest.raises(InputError, match="new to the model"):
        calibrate(made.run, made.north, out=tmp_path / "out")
    with pytest.raises(InputError, match="holds the model to calibrate"):
        calibrate(made.run / "model", made.site, out=made.run, overwrite=True)


def test_the_model_to_calibrate_is_safe_however_it_is_named(made, monkeypatch):
    monkeypatch.chdir(made.run / "model")
    with pytest.raises(InputError, match="holds the model to calibrate"):
        calibrate(".", made.site, out="..", overwrite=True)


def test_no_command_writes_its_tables_into_a_model_folder(made):
    out = made.east / "model"
    for command in (partial(train, **QUICK), partial(evaluate, made.run), partial(calibrate, made.run)):
        with pytest.raises(InputError, match="safe to share"):
            command(made.site, out=out)
    assert sorted(file.name for file in out.iterdir()) == ["model.json", "model.safetensors"]


@pytest.mark.parametrize("name", ["model-format-1", "model-format-2", "model-format-2-finetuned"])
def test_an_old_model_is_pointed_to_calibrate_and_then_promises(name, made, tmp_path, ssdl):
    shutil.copytree(STORED / name, old := tmp_path / "old")
    made.site.to_csv(sheet := tmp_path / "site.csv")
    assert (
        "ssdl calibrate" in ssdl("predict", old, sheet.parent, made.new["file"][0], "--sensitivity", "opacity=0.9").err
    )
    done = ssdl("calibrate", old, sheet, "--sensitivity", "opacity=0.9", "--out", tmp_path / "new")
    assert done.status == 0 and "a specificity of" in done.out and "could not be checked" in done.err
    assert (predict(tmp_path / "new", made.site["file"][9:])["label"] == "opacity").all()
    assert "could not be checked" in str(evaluate(tmp_path / "new", made.new[8:10], out=tmp_path / "out"))
