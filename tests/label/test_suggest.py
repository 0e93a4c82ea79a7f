import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from ssdl_fastai.all import InputError, read_labels, suggest, train
from ssdl_fastai.label import choosing


@pytest.fixture(scope="module")
def run(phantoms, tiny, tmp_path_factory):
    return train(phantoms.labelled, phantoms.pool, phantoms.test, out=tmp_path_factory.mktemp("run"), **tiny).folder


def test_a_filled_sheet_goes_straight_back_into_train(run, phantoms, tiny, tmp_path, ssdl):
    assert ssdl("suggest", run, phantoms.root / "pool", "-n", 6, "--csv", tmp_path / "next.csv").status == 0
    sheet = pd.read_csv(tmp_path / "next.csv", dtype=str)
    assert len(set(sheet["file"])) == 6 and sheet["label"].isna().all()
    sheet.loc[:3, "label"] = [f"{Path(file).parent.name.upper()} " for file in sheet["file"][:4]]
    sheet.to_csv(tmp_path / "next.csv", sep=";", index=False, encoding="utf-8-sig")
    again = train(tmp_path / "next.csv", phantoms.root / "pool", out=tmp_path / "run", **tiny | {"filter": "none"})
    assert again.classifier.classes == ["normal", "opacity"] and len(again.fit.pool) == 24 - 4
    assert len(read_labels(tmp_path / "run/used-labels.csv")) == 10 + 4
    assert not set(suggest(tmp_path / "run", phantoms.root / "pool", 100)["file"]) & set(sheet["file"][:4])
    assert ssdl("suggest", run, phantoms.root / "pool", "--csv", tmp_path / "next.csv").status == 1


def test_a_sheet_whose_earlier_labels_are_gone_is_refused(run, phantoms, tmp_path):
    suggest(run, phantoms.pool, 2).assign(label="normal", adds_to="lost.csv").to_csv(tmp_path / "next.csv")
    with pytest.raises(InputError, match=r"lost\.csv, which is gone"):
        read_labels(tmp_path / "next.csv")


def test_only_new_readable_distinct_and_familiar_images_are_suggested(run, phantoms, tmp_path):
    Image.effect_noise((64, 64), 80).save(tmp_path / "noise.png")
    (tmp_path / "broken.png").write_text("not an image")
    shutil.copy(phantoms.pool[0], tmp_path / "twin.png")
    Image.open(phantoms.test["file"][0]).save(tmp_path / "test.jpg", quality=95)
    files = set(map(Path, suggest(run / "model", [phantoms.root, tmp_path], 100)["file"]))
    assert len(files) > 15 and files <= set(phantoms.pool)
    with pytest.raises(InputError, match="nothing to suggest"):
        suggest(run, phantoms.root / "test")


def test_a_model_folder_alone_and_a_large_pool(run, phantoms, tmp_path, monkeypatch, capsys):
    model = shutil.copytree(run / "model", tmp_path / "shared")
    assert suggest(model, phantoms.pool, 3)["file"].equals(suggest(model, phantoms.pool, 9)["file"][:3])
    assert "outside its run folder" in capsys.readouterr().err
    monkeypatch.setattr(choosing, "CANDIDATES", 5)
    assert len(suggest(model, phantoms.pool, 9)) == 5


def test_a_copy_that_left_one_pool_is_not_suggested_from_another(phantoms, tiny, tmp_path):
    twin = shutil.copy(phantoms.pool[0], tmp_path / "twin.png")
    train(phantoms.labelled, [phantoms.pool[0], twin], out=tmp_path / "run", **tiny | {"filter": "none"})
    assert set(suggest(tmp_path / "run", phantoms.pool[1:], 100)["file"]) <= set(map(str, phantoms.pool[1:]))


def test_the_filter_is_the_one_that_the_model_was_trained_with(phantoms, tiny, tmp_path):
    train(phantoms.labelled, out=tmp_path, **tiny | {"filter": "share:0.75"})
    assert 0 < len(suggest(tmp_path, phantoms.pool, 100)) <= 6


@pytest.fixture(scope="module")
def quick(tiny):
    return {name: tiny[name] for name in ("backbone", "weights", "size")}


def filled(sheet, path):
    sheet.assign(label=[Path(file).parent.name for file in sheet["file"]]).to_csv(path, index=False)
    return path


def test_rounds_from_nothing_end_in_a_model_that_claims_nothing_from_them(phantoms, quick, tmp_path, ssdl):
    pool, flags = phantoms.root / "pool", [f"--set={name}={value}" for name, value in quick.items()]
    assert ssdl("suggest", pool, "-n", 1, "--csv", tmp_path / "first.csv", *flags).status == 0
    first = filled(pd.read_csv(tmp_path / "first.csv"), tmp_path / "first.csv")
    with pytest.raises(InputError, match="Choose another name"):
        suggest(None, pool, labelled=first, csv=first, **quick)
    second = filled(suggest(None, pool, 11, labelled=first, test=phantoms.test, **quick), tmp_path / "second.csv")
    run = train(second, pool, out=tmp_path / "run", **quick)
    assert len(read_labels(second)) == 12 and run.estimate is None
    assert "A model chose 12 of the 12" in str(run.audit)
    with pytest.raises(InputError, match="a model chose"):
        run.classifier.decision_rule(sensitivity={"opacity": 0.5})

    third = filled(suggest(run.folder, phantoms.root / "test", 12, at_random=True), tmp_path / "third.csv")
    again = train(third, out=tmp_path / "again", **quick)
    assert again.estimate["images"][0] == 12 and again.classifier.validation.points[1][0].patients == 6


def test_with_no_model_copies_noise_and_test_patients_are_passed_over(phantoms, quick, tmp_path):
    Image.effect_noise((64, 64), 80).save(tmp_path / "noise.png")
    Image.open(phantoms.pool[1]).save(tmp_path / "twin.jpg", quality=95)
    pool = pd.DataFrame({"file": phantoms.pool, "patient": [f"p{row // 2}" for row in range(24)]})
    test = phantoms.test[:1].assign(patient="p11")
    assert set(map(Path, suggest(None, [pool, tmp_path], 99, test=test, **quick)["file"])) == set(phantoms.pool[:22])
    drawn = suggest(None, pool, 99, at_random=True, labelled=pool[:1].assign(label="normal"), test=test)
    assert sorted(drawn["patient"]) == sorted(f"p{number}" for number in range(1, 11))


def test_findings_get_a_column_each_with_or_without_a_model(phantoms, quick, tmp_path):
    findings = ["Opacity", "Odd"]
    sheet = suggest(None, phantoms.pool, 12, findings=findings, **quick)
    sheet["Opacity"], sheet["Odd"] = sheet["file"].str.contains("/opacity/").astype(int), [1, 0, ""] * 4
    sheet.to_csv(tmp_path / "first.csv", index=False)
    run = train(tmp_path / "first.csv", out=tmp_path / "run", findings=findings, **quick | {"filter": "none"})
    more = suggest(run.folder, phantoms.pool, 3)
    assert not more[findings].any(axis=None) and set(more["file"]).isdisjoint(sheet["file"])
    more.assign(Odd=1).to_csv(tmp_path / "second.csv", index=False)
    assert read_labels(tmp_path / "second.csv", findings=findings)["label"][12:].tolist() == ["Opacity?|Odd"] * 3


def test_where_selects_from_the_pool_and_frees_no_test_image(run, phantoms):
    pool = pd.DataFrame({"file": [*phantoms.pool, *phantoms.test["file"]], "source": ["a", "b"] * 18})
    assert set(map(Path, suggest(run, pool, 99, where="source=a")["file"])) <= set(phantoms.pool[::2])
    with pytest.raises(InputError, match="No sheet has the column"):
        suggest(run, pool, where="view=PA")
    with pytest.raises(InputError, match="its own labels"):
        suggest(run, pool, test=phantoms.test)


def test_what_where_dropped_is_not_suggested_in_any_later_round(phantoms, quick, tmp_path):
    def offered(*given, **options):
        return set(map(Path, suggest(*given, 99, at_random=True, **options)["file"]))

    labels, pool, folder = tmp_path / "labels.csv", tmp_path / "pool.csv", phantoms.root / "pool"
    views = pd.DataFrame({"file": phantoms.pool, "view": ["PA", "L"] * 12})
    pd.concat([phantoms.labelled.assign(view="PA"), views[:8].assign(label="normal")]).to_csv(labels, index=False)
    views.to_csv(pool, index=False)
    unseen = set(phantoms.pool[8:])
    assert offered(None, folder, labelled=labels, where="view=PA") == unseen
    assert offered(None, [pool, folder], where="view=PA") == set(phantoms.pool[::2])

    run = train(labels, out=tmp_path / "run", where="view=PA", **quick).folder
    assert offered(run, folder) == unseen
    assert offered(run, pool) == set(phantoms.pool[8::2])
    assert offered(run, [pool, folder], where="view=L") == set(phantoms.pool[1::2])

    second = filled(sheet := suggest(run, folder, 2, at_random=True), tmp_path / "second.csv")
    rest = unseen - set(map(Path, sheet["file"]))
    assert offered(None, folder, labelled=second) == rest
    assert offered(train(second, out=tmp_path / "again", **quick).folder, folder) == rest
    labels.unlink()
    with pytest.raises(InputError, match="which images the run's --where dropped"):
        offered(run, folder)
