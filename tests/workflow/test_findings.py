"""Several findings, from one sheet to everything that reads the model."""

import json
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from ssdl_fastai.all import (
    calibrate,
    evaluate,
    explain,
    export_onnx,
    load_as_learner,
    load_model,
    load_results,
    predict,
    run_study,
    train,
)
from ssdl_fastai.core.messages import InputError
from ssdl_fastai.pixels import to_pixels
from ssdl_fastai.pixels.phantoms import write_phantom_findings

FINDINGS = ["opacity", "cardiomegaly"]
P, HAS = ([prefix + name for name in FINDINGS] for prefix in ("p_", "has_"))
TINY = {"backbone": "test_resnet", "weights": "none", "size": 64, "filter": "none", "precision": "float32"}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("findings")
    sheet, test, site = (write_phantom_findings(root / str(seed), n, "north", seed, 64) for seed, n in SETS)
    sheet.loc[[1, 3], "opacity"] = test.loc[0, "opacity"] = -1
    sheet = sheet.astype(dict.fromkeys(FINDINGS, "Int64"))
    sheet.loc[48:, FINDINGS] = pd.NA
    sheet.to_csv(root / "labels.csv", index=False)
    run = train(root / "labels.csv", test=test, findings=FINDINGS, out=root / "run", **TINY)
    return SimpleNamespace(
        root=root, run=run, sheet=sheet, test=test, site=site, found=predict(run.folder, test["file"])
    )


SETS = [(0, 60), (120, 24), (240, 36)]


def test_each_finding_is_learnt_and_scored_on_its_own_answers(made):
    assert list(made.found) == ["file", "label", "status", *P, *HAS] and len(made.run.fit.pool) == 12
    metrics, estimate = (table.set_index("metric") for table in (made.run.metrics, made.run.estimate))
    for name in FINDINGS:
        known = made.test[name] >= 0
        auc = roc_auc_score(made.test[name][known], made.found[f"p_{name}"][known])
        assert metrics["value"][f"AUC {name}"] == pytest.approx(auc) and auc > 0.75
    assert metrics["value"]["AUC"] == pytest.approx(metrics["value"][[f"AUC {name}" for name in FINDINGS]].mean())
    assert estimate["images"][["AUC opacity", "AUC cardiomegaly"]].tolist() == [46, 48]
    called = made.found[made.found["status"] == "ok"]
    assert (called[HAS].to_numpy() == (called[P].to_numpy() > 0.5)).all()
    assert set(called["label"]) == {"none", "opacity", "cardiomegaly", "opacity|cardiomegaly"}


def test_the_report_speaks_of_each_finding(made):
    topics, page = [line.split(":")[0] for line in made.run.report.verdict], made.run.report.page
    assert topics[:3] == ["Verdict", *FINDINGS] and "cardiomegaly" in made.run.report.verdict[0]
    assert page.count("Confusion matrix") == 2 and "on 48 labelled images" in page and "no cardiomegaly" in page


def test_a_prevalence_or_a_sensitivity_moves_only_its_own_finding(made):
    files, rule = made.test["file"], made.run.classifier.decision_rule(sensitivity=dict.fromkeys(FINDINGS, 0.9))
    assert [point.patients for point in rule.chosen.values()] == [15, 12]
    rare, p = predict(made.run.classifier, files, prevalence={"Opacity": 0.1}), made.found["p_opacity"]
    assert np.allclose(rare["p_opacity"], p / (p + 9 * (1 - p)), atol=1e-6)
    assert np.allclose(rare["p_cardiomegaly"], made.found["p_cardiomegaly"], atol=1e-6)
    with pytest.raises(InputError, match="19 or more patients of the class cardiomegaly"):
        predict(made.run.classifier, files, sensitivity={"cardiomegaly": 0.95})


def test_evaluate_knows_the_findings_from_the_model_alone(made, tmp_path):
    joined = [
        "|".join(name.title() for name in FINDINGS if row[name]) or "No Finding" for _, row in made.site.iterrows()
    ]
    sheet = made.site[["file", "patient"]].assign(findings=joined, ward=["a", "a", "b"] * 12)
    found = evaluate(made.run.classifier, sheet, out=tmp_path, by="ward", prevalence={"opacity": 0.05})
    metrics = pd.read_csv(tmp_path / "metrics.csv").set_index(["group", "metric"])
    assert list(metrics) == ["value", "low", "high", "images"]
    assert {"AUC", "AUC opacity", "recall no opacity", "PPV opacity at 5%"} < set(metrics.loc["all"].index)
    assert "AUC cardiomegaly" in metrics.loc["ward=b"].index and "AUC" not in metrics.loc["ward=b"].index  # no opacity
    assert found.predictions["true_opacity"].tolist() == made.site["opacity"].tolist()


def test_evaluate_leaves_out_training_images_and_takes_some_of_the_findings(made, tmp_path):
    sheet = pd.concat([made.site, made.sheet[:6]]).drop(columns="opacity")
    found = evaluate(made.run.folder, sheet, out=tmp_path, findings="Cardiomegaly")
    assert found.metrics.set_index("metric")["images"]["AUC"] == 36 and "p_opacity" not in found.predictions
    own = made.run.metrics.set_index("metric")["value"]["AUC cardiomegaly"]
    assert f"against {own:.2f} on its own test set" in str(found.report)
    with pytest.raises(InputError, match="Did you mean 'opacity'"):
        evaluate(made.run.folder, sheet, out=tmp_path, findings="opacty")


@pytest.fixture(scope="module")
def moved(made):
    options = {"sensitivity": {"OPACITY": 0.9, "cardiomegaly": 0.8}, "out": made.root / "site"}
    return calibrate(made.run.folder, made.site, **options)


def test_calibrating_keeps_each_ranking_and_each_promise(made, moved):
    found = predict(moved.folder, made.site["file"])
    for name, wanted in zip(FINDINGS, (0.9, 0.8), strict=True):
        assert found[f"has_{name}"][made.site[name] == 1].mean() >= wanted
    after = predict(moved.folder, made.test["file"])[P]
    assert (after.rank() == made.found[P].rank()).all(axis=None) and not np.allclose(after, made.found[P], atol=1e-3)
    assert set(moved.metrics["model"]) == {"before", "after"}
    chosen = moved.classifier.decision_rule(sensitivity={"Opacity": 0.5}).chosen
    assert chosen[0].sensitivity[0] < 0.6 and chosen[1] == moved.classifier.decision_rule().chosen[1]


def test_a_site_that_answers_for_one_finding(made, tmp_path):
    sheet = made.site.drop(columns="opacity").rename(columns={"patient": "MRN"})
    found = evaluate(made.run.classifier, sheet, out=tmp_path / "out")
    assert found.report.verdict[1].startswith("opacity: This model is untested") and "AUC" in found.report.verdict[2]
    with pytest.raises(InputError, match="--finding"):
        calibrate(made.run.folder, sheet, out=tmp_path / "one")
    calibrate(made.run.folder, sheet, out=tmp_path / "one", findings="cardiomegaly", columns={"patient": "MRN"})
    other = made.test.rename(columns={"patient": "MRN"})
    again = calibrate(tmp_path / "one", other, out=tmp_path / "again")
    assert json.loads((again.folder / "inputs.json").read_text())["columns"] == {"patient": "MRN"}
    assert set(predict(again.folder, other["file"])["label"]) - {""} == {"cardiomegaly", "no cardiomegaly"}


def test_onnx_and_the_learner_agree_with_predict(made, moved, tmp_path):
    runtime, found = pytest.importorskip("onnxruntime"), predict(moved.folder, made.site["file"])
    called = moved.classifier.decision_rule()(found[P].to_numpy())[1]  # for unfamiliar images too
    session = runtime.InferenceSession(export_onnx(moved.folder, tmp_path / "model.onnx"))
    images = torch.stack([to_pixels(file, 64) for file in made.site["file"]]) / 255
    probabilities, labels = session.run(None, {"images": images.numpy()})
    about = session.get_modelmeta().custom_metadata_map
    assert (json.loads(about["classes"]), about["multi_label"]) == (FINDINGS, "true")
    assert np.allclose(probabilities, found[P], atol=1e-3) and (labels == called).all()

    learn = load_as_learner(moved.folder, made.site)
    with learn.no_bar():
        probabilities, targets, decoded = learn.get_preds(with_decoded=True)
        names = learn.predict(made.site["file"][0])[0]
    assert np.allclose(probabilities, found[P], atol=1e-5) and (decoded.numpy() == called).all()
    assert (targets.numpy() == made.site[FINDINGS].to_numpy()).all() and "|".join(names) == found["label"][0]


def test_a_learner_for_one_of_the_findings(made):
    learn = load_as_learner(made.run.classifier, made.test.drop(columns="opacity"), findings="Cardiomegaly")
    with learn.no_bar():
        probabilities, targets = learn.get_preds()
    assert np.allclose(probabilities, made.found[["p_cardiomegaly"]], atol=1e-5)
    assert targets[:, 0].tolist() == made.test["cardiomegaly"].tolist()


def test_each_finding_has_its_own_map(made, tmp_path):
    maps = [
        np.load(explain(made.run.folder, made.test["file"][0], tmp_path / name, name, raw=True)["map"][0])
        for name in FINDINGS
    ]
    assert abs(np.corrcoef(maps[0].ravel(), maps[1].ravel())[0, 1]) < 0.9
    assert load_model(made.run.folder).usual_maps.shape[0] == 2


def test_one_finding_is_the_model_of_two_classes(made, tmp_path):
    sheet = made.sheet[:24]
    one = train(sheet, made.site, findings="cardiomegaly", out=tmp_path / "one", **TINY)
    as_classes = sheet[["file", "patient"]].assign(label=np.where(sheet["cardiomegaly"], "cardiomegaly", "clear"))
    two = train(as_classes, made.site, out=tmp_path / "two", **TINY)
    first, second = (predict(run.folder, made.test["file"]) for run in (one, two))
    assert np.allclose(first["p_cardiomegaly"], second["p_cardiomegaly"], atol=1e-3) and "p_opacity" not in first
    assert one.estimate["metric"].tolist() == [
        "balanced accuracy",
        "recall no cardiomegaly",
        "recall cardiomegaly",
        "AUC",
    ]
    found = evaluate(two.folder, made.test, out=tmp_path / "out", findings="cardiomegaly")
    assert found.predictions["true_label"].value_counts().to_dict() == {"clear": 18, "cardiomegaly": 6}


@pytest.mark.parametrize("settings", [{"epochs": 1}, {"recipe": "plain", "method": "fixmatch"}, {"recipe": "finetune"}])
def test_recipes_that_train_learn_findings_too(made, tmp_path, settings):
    quick = TINY | {"epochs": 1, "steps_per_epoch": 2, "size": 32} | settings
    run = train(made.sheet[36:], findings=FINDINGS, out=tmp_path, **quick)
    found = predict(run.folder, made.test["file"][:4])[P]
    assert run.fit.steps == 2 and (found.std() > 0).all() and not np.allclose(found.sum(axis=1), 1, atol=1e-7, rtol=0)


def test_the_run_stores_how_it_read_its_sheet(made, tmp_path):
    sheet = made.site.assign(
        file=[file.name for file in made.site["file"]], view=["PA", "PA", "PA", "PA", "LAT", "PA"] * 6
    )
    sheet.loc[1, "file"] = "gone.png"
    sheet.to_csv(tmp_path / "sheet.csv", index=False)
    options = {"images": made.root / "240", "where": "view=PA", "skip_missing": True, "findings": FINDINGS}
    run = train(tmp_path / "sheet.csv", out=tmp_path / "run", **options, **TINY)
    stored = json.loads((run.folder / "inputs.json").read_text())
    assert [stored[name] for name in options] == [[str(made.root / "240")], {"view": ["PA"]}, True, FINDINGS]
    assert len(run.fit.labels) == 29


def test_a_study_draws_or_reads_splits_of_findings(made, tmp_path):
    sheet = pd.concat([made.site, made.test[1:]], ignore_index=True).assign(view=["LAT"] * 3 + ["PA"] * 56)
    sheet.assign(file=[file.name for file in sheet["file"]]).to_csv(tmp_path / "sheet.csv", index=False)
    joined = ["|".join(name for name in FINDINGS if row[name]) or "No Finding" for _, row in sheet.iterrows()]
    split = sheet[["file"]].assign(seed=0, label=joined, role=["labelled"] * 20 + ["unlabelled"] * 16 + ["test"] * 23)
    split.to_csv(tmp_path / "fixed.csv", index=False)
    (tmp_path / "study.toml").write_text(f"""
        collection = "sheet.csv"
        images = {json.dumps([str(made.root / name) for name in ("120", "240")])}
        where = {{ view = "PA" }}
        findings = {json.dumps(FINDINGS)}
        seeds = 1
        methods = "mixmatch-pbc"
        settings = {{ backbone = "test_resnet", weights = "none", size = 64, precision = "float32", altered = 0 }}
        task = [
            {{ name = "both", labels = 20, test = 20, pool = 16 }},
            {{ name = "one", findings = "opacity", labels = 10, mix = [30, 70], test = 10, pool = 10 }},
            {{ splits = "fixed.csv" }},
        ]
    """)
    run_study(tmp_path / "study.toml", tmp_path / "out", workers=1, figures=False)
    found = load_results(tmp_path / "out")
    results, each = found.results.set_index("task"), found.by_finding().set_index(["task", "finding"])["auc"]
    assert results["error"].tolist() == [""] * 3 and results["mix"].tolist() == ["as found", "30/70", "as found"]
    assert results[["tp", "fp", "fn", "tn"]].sum(axis=1).tolist() == [2 * 20, 10, 2 * 23]
    assert each["both"].mean() == pytest.approx(results["auc"]["both"], abs=1e-4) and each["fixed"].max() > 0.8
    assert (tmp_path / "out/tables/findings.md").is_file()
    (tmp_path / "study.toml").write_text((tmp_path / "study.toml").read_text().replace("pool = 16", "pool = 17"))
    with pytest.raises(InputError, match="only 16 are left"):
        run_study(tmp_path / "study.toml", tmp_path / "out")


def test_a_shortcut_counts_against_its_own_finding_and_chosen_labels_only_teach(made, tmp_path):
    framed = write_phantom_findings(tmp_path, 48, "east", 600, 64).query("opacity == 1")
    sheet = pd.concat([made.site.query("opacity == 0"), framed]).assign(source="", chosen_by=["model"] * 4 + [""] * 36)
    run = train(sheet, findings=FINDINGS, out=tmp_path / "run", **TINY)
    said = dict(line.split(": ", 1) for line in run.report.verdict)
    assert "Do not trust" in said["opacity"] and "shortcut" not in said["cardiomegaly"]
    assert "A grave shortcut to opacity" in said and run.estimate["images"].max() == 36
