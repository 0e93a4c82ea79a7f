import io
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import timm
import torch

from ssdl_fastai.all import InputError, get_recipe, load_model, predict, read_splits, train, write_phantoms
from ssdl_fastai.core.presets import METHODS
from ssdl_fastai.head.metrics import metrics_with_intervals
from ssdl_fastai.workflow import model_folder
from ssdl_fastai.workflow.fitting import fit
from ssdl_fastai.workflow.recipes import RECIPES
from ssdl_fastai.workflow.routes import blank_classifier

ROUTES = ["default", "finetune"]


@pytest.fixture(scope="module")
def tiny(tiny):
    return tiny | {"backbone": "test_resnet"}


@pytest.fixture
def options(tiny):
    return [argument for name, value in tiny.items() for argument in ("--set", f"{name}={value}")]


def weights(run):
    return (run / "model/model.safetensors").read_bytes()


def test_train_then_predict_offline_in_a_new_process(phantoms, options, tmp_path, ssdl, python):
    sets = phantoms.root / "labelled", "--unlabelled", phantoms.root / "pool", "--test", phantoms.root / "test"
    commands = []
    for recipe in ROUTES:
        done = ssdl("train", *sets, "--out", tmp_path / recipe, "--recipe", recipe, *options)
        assert done.status == 0 and "Labelled: 8 normal, 2 opacity" in done.err and "\r" not in done.err
        printed = [line.split("  ")[0] for line in done.out.splitlines()[:4]]
        assert printed == ["balanced accuracy", "recall normal", "recall opacity", "AUC"]
        assert done.out.count("(95% interval") >= 4 and "Verdict" in done.out
        moved = shutil.move(tmp_path / recipe / "model", tmp_path / f"{recipe}-elsewhere")
        commands.append(["predict", str(moved), *map(str, phantoms.test["file"][5:])])

    code = "import json, sys; from ssdl_fastai.cli import main; sys.exit(max(map(main, json.loads(sys.argv[1]))))"
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "none"), "SSDL_CACHE": str(tmp_path / "none")}
    header = "file,label,status,p_normal,p_opacity\n"
    before, *tables = python(code, json.dumps(commands), **offline).split(header)
    assert not before
    for recipe, rows in zip(ROUTES, tables, strict=True):
        measured = pd.read_csv(tmp_path / recipe / "test-predictions.csv").drop(columns=["true_label", "excluded"])
        table = pd.read_csv(io.StringIO(header + rows))
        pd.testing.assert_frame_equal(table, measured[5:].reset_index(drop=True), atol=1e-5)


@pytest.mark.parametrize("recipe", ROUTES)
def test_the_seed_decides_the_model_and_test_images_do_not(recipe, phantoms, tiny, tmp_path):
    tiny = tiny | {"altered": 12}  # fewer than the images, so that the seed must choose
    renamed = shutil.copy(phantoms.test["file"][0], tmp_path / "renamed.png")
    train(phantoms.labelled, phantoms.pool, out=tmp_path / "a", recipe=recipe, **tiny)
    torch.rand(5)
    train(phantoms.labelled, [renamed, *phantoms.pool], phantoms.test, out=tmp_path / "b", recipe=recipe, **tiny)
    train(phantoms.labelled, phantoms.pool, out=tmp_path / "c", recipe=recipe, seed=1, **tiny)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")


@pytest.mark.parametrize("recipe", ROUTES)
def test_watching_test_images_does_not_change_training(recipe, phantoms, tiny):
    given = phantoms.labelled, phantoms.pool, get_recipe(recipe, **tiny)
    plain, watching = (fit(*given, watch=watch, tells_unfamiliar=False) for watch in ([], phantoms.pool))
    assert all(
        map(
            torch.equal,
            plain.learner.model.state_dict().values(),
            watching.learner.model.state_dict().values(),
            strict=True,
        )
    )


def test_the_methods_differ_but_take_the_same_steps(phantoms, tiny):
    settings = tiny | {"steps_per_epoch": 0, "batch_size": 4, "filter": "share:0.5"}
    recipes = [get_recipe("plain", method=method, **settings) for method in METHODS]
    fits = [fit(phantoms.labelled, phantoms.pool, recipe, tells_unfamiliar=False) for recipe in recipes]
    assert [(one.learner.train_iter, len(one.pool)) for one in fits] == [(12, 0)] * 2 + [(12, 12)] * 3
    assert len({one.learner.model.weight.abs().sum().item() for one in fits}) == len(METHODS)


@pytest.mark.parametrize("name", [name for name in RECIPES if name.startswith("paper")])
def test_the_papers_recipes_train(name, phantoms):
    recipe = get_recipe(name, weights="none", size=64, epochs=1, steps_per_epoch=2, batch_size=2, lr=1e-3)
    is_whole = "resnet" not in name  # it is large, and smaller ResNets are finished in other tests
    fitted = fit(phantoms.labelled, phantoms.pool[:8], recipe, watch=phantoms.pool[:2], tells_unfamiliar=is_whole)
    assert fitted.classifier.head.weight.abs().sum() > 0
    assert np.isfinite(fitted.watched).all()


@pytest.mark.parametrize("recipe", ROUTES)
def test_two_labels_in_each_class_and_no_pool(recipe, phantoms, tiny, tmp_path, capsys):
    with pytest.raises(InputError, match="'opacity' needs 2 labelled images"):
        train(phantoms.labelled[:9], out=tmp_path, recipe=recipe, **tiny)
    four = phantoms.labelled.iloc[[0, 1, 8, 9]]
    run = train(four, out=tmp_path, recipe=recipe, **tiny | {"steps_per_epoch": 30, "batch_size": 4})
    assert "training supervised" in capsys.readouterr().err
    assert predict(run.classifier, four["file"])["label"].tolist() == four["label"].tolist()


def test_a_pool_with_nothing_left_trains_supervised(phantoms, tiny, tmp_path, capsys):
    foreign = write_phantoms(tmp_path / "pool", 3, 3, hospital="east", size=64)["file"]
    assert train(phantoms.labelled, foreign, out=tmp_path / "run", **tiny).fit.pool == []
    assert "training supervised" in capsys.readouterr().err


def test_the_model_folder_is_safe_to_share(phantoms, tiny, tmp_path):
    torch.save(timm.create_model(tiny["backbone"]).state_dict(), tmp_path / "secret.pth")
    train(phantoms.labelled, phantoms.pool, out=tmp_path, **tiny | {"weights": tmp_path / "secret.pth"})
    (tmp_path / "secret.pth").unlink()
    files = {file.name: file.read_bytes() for file in (tmp_path / "model").iterdir()}
    assert set(files) == {"model.json", "model.safetensors"}
    assert not any(
        word in content for word in (b"north-", b"phantom-", b"secret", bytes(tmp_path)) for content in files.values()
    )
    description = json.loads(files["model.json"])
    assert description["recipe"]["epochs"] == 2 and description["versions"]["torch"] in torch.__version__
    assert load_model(tmp_path).classes == ["normal", "opacity"]


def test_overwriting(phantoms, tiny, tmp_path, monkeypatch):
    train(phantoms.labelled, None, phantoms.test, out=tmp_path, **tiny)
    (tmp_path / "notes.txt").write_text("mine")
    first = weights(tmp_path)
    with pytest.raises(InputError, match="--overwrite"):
        train(phantoms.labelled, out=tmp_path, seed=1, **tiny)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(model_folder, "library_versions", lambda: 1 / 0)  # fails halfway through the folder
        train(phantoms.labelled[1:], out=tmp_path, overwrite=True, **tiny)
    assert weights(tmp_path) == first
    train(phantoms.labelled[1:], out=tmp_path, overwrite=True, **tiny)
    assert weights(tmp_path) != first
    assert sorted(file.name for file in tmp_path.glob("[!.]*") if not file.match("labels-*.csv")) == [
        "audit.json",
        "history.csv",
        "inputs.json",
        "model",
        "notes.txt",
        "report.html",
        "used-images.csv",
        "used-labels.csv",
    ]


def test_damaged_and_later_models_are_refused(tiny, tmp_path):
    model_folder.save_model(blank_classifier(get_recipe(**tiny), "ab"), tmp_path / "model")
    (tmp_path / "model/model.safetensors").write_bytes(weights(tmp_path)[:-2] + b"??")
    with pytest.raises(InputError, match="damaged"):
        load_model(tmp_path)
    (tmp_path / "model/model.json").write_text('{"format": 99}')
    with pytest.raises(InputError, match="later release"):
        load_model(tmp_path)


def test_unreadable_files_in_each_role(phantoms, tiny, tmp_path, capsys):
    (broken := tmp_path / "broken.png").write_text("not an image")
    row = pd.DataFrame({"file": [broken], "label": ["normal"]})
    with pytest.raises(InputError, match=r"broken\.png"):
        train(pd.concat([phantoms.labelled, row]), out=tmp_path / "a", **tiny)
    assert broken not in train(phantoms.labelled, [broken, *phantoms.pool], out=tmp_path / "b", **tiny).fit.pool
    assert "broken.png" in capsys.readouterr().err
    assert "broken.png: it is not an image" in (tmp_path / "b/unreadable.csv").read_text()
    with pytest.raises(InputError, match=r"test images:\n.*broken\.png"):
        train(phantoms.labelled, None, pd.concat([row, phantoms.test]), out=tmp_path / "c", **tiny)
    assert not (tmp_path / "a").exists() and not (tmp_path / "c").exists()


def test_leaky_test_images_are_left_out_of_the_metrics_and_counted(phantoms, tiny, tmp_path):
    test = pd.concat([phantoms.labelled[:3], phantoms.test])
    test.iloc[3, test.columns.get_loc("patient")] = "phantom-5"
    run = train(phantoms.labelled, phantoms.pool, test, out=tmp_path / "some", **tiny)
    assert run.metrics["images"][0] == 11 and sorted(run.test.left_out.values()) == [1, 3]
    assert pd.read_csv(tmp_path / "some/test-predictions.csv")["excluded"].notna().tolist() == [True] * 4 + [False] * 11
    run = train(phantoms.labelled, phantoms.pool, phantoms.labelled, out=tmp_path / "all", **tiny)
    assert run.metrics is None and run.report.path.exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("train lost --out run", "lost does not exist"),
        ("train labelled/normal --out run", "a folder for each class"),
        ("train labelled --unlabelled lost --out run", "lost does not exist"),
        ("train labelled --out run --recipe fintune", "Did you mean 'finetune'"),
        ("train labelled --out run --set lr=fast", "lr must be a number"),
        ("train labelled --out run --set start=middle", "Unknown start"),
        ("label pool --csv new.csv --set seed=1", "Unknown setting 'seed'"),
        ("suggest pool --set n=3", "Unknown setting 'n'"),
        ("predict run test --prevalence 0.1", "like pneumonia=0.05"),
        ("suggest run pool --csv labelled/normal/north-00000.png", "choose another place"),
        ("train labelled --out run --device tpu", "not available"),
        ("train labelled --out run --weights lost.pth", "does not exist"),
        ("predict labelled test", "holds no model"),
        ("predict run test --csv labelled/normal/north-00000.png", "not a file that ssdl wrote"),
        ("data covd --out data", "Did you mean 'covid'"),
        ("study lost.toml --out out", "Cannot read the study"),
    ],
)
def test_errors_name_their_cause(arguments, cause, phantoms, ssdl, monkeypatch):
    monkeypatch.chdir(phantoms.root)
    done = ssdl(*arguments.split())
    assert (done.status, done.out) == (1, "")
    assert cause in done.err


def test_intervals_cover_the_truth_and_widen_for_repeated_patients():
    rng, truth = np.random.default_rng(0), np.repeat([0, 1], 31)
    expected, covered = np.array([0.8413, 0.8413, 0.8413, 0.9214]), []  # Φ(1) and Φ(√2)
    for _ in range(300):
        positive = 1 / (1 + np.exp(-rng.normal(2 * truth - 1)))
        probabilities = np.column_stack([1 - positive, positive])
        table = metrics_with_intervals(truth, probabilities, ["a", "b"])
        covered.append((table["low"] <= expected) & (expected <= table["high"]))
    assert np.mean(covered, axis=0) == pytest.approx(0.96, abs=0.035)
    repeated = metrics_with_intervals(truth, probabilities, ["a", "b"], [f"p{row // 4}" for row in range(62)])
    assert (repeated["low"] < table["low"]).all()


def test_the_demo(ssdl, tmp_path):
    done = ssdl("demo", "--out", tmp_path)
    alone, with_pool = (float(line.split()[2]) for line in done.out.splitlines() if line.startswith("balanced"))
    assert done.status == 0 and "synthetic" in done.out
    assert alone < 0.92 and with_pool > max(alone, 0.8)


def test_a_real_split(shared, tmp_path):
    split = read_splits(shared / "cxr/splits/covid-10.csv")[0]
    labelled, pool, test = (split[split["role"] == role] for role in ("labelled", "unlabelled", "test"))
    assert train(labelled, pool["file"], test, out=tmp_path).metrics["value"][0] >= 0.9
