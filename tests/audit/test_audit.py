import json
import shutil
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageOps
from test_images import dicom, saved

from ssdl_fastai.audit.checks import audit_dataset
from ssdl_fastai.audit.probes import run_probes
from ssdl_fastai.core.messages import InputError
from ssdl_fastai.core.text_tables import write_csv
from ssdl_fastai.data.dataset import (
    COPY_IN_POOL,
    COPY_OF_LABELLED,
    COPY_OF_TEST,
    LABELLED_PATIENT,
    TEST_PATIENT,
    inspect_dataset,
    load_dataset,
)
from ssdl_fastai.data.descriptors import descriptor
from ssdl_fastai.data.options import sheet_options
from ssdl_fastai.data.tables import read_labels
from ssdl_fastai.pixels.phantoms import draw_phantom, write_phantoms
from ssdl_fastai.workflow.screening import audit


@pytest.fixture
def sets(tmp_path):
    tables = [
        write_phantoms(tmp_path / name, 3, 3, first_seed=seed, size=96)
        for name, seed in (("labelled", 0), ("pool", 100), ("test", 200))
    ]
    return SimpleNamespace(all=tables, labelled=tables[0], pool=tables[1], test=tables[2], root=tmp_path)


def resave(source, target):
    Image.open(source).resize((72, 80)).save(target, "JPEG", quality=80)


def found(result, check, severity="warning"):
    return [finding for finding in result.findings if (finding.check, finding.severity) == (check, severity)]


def named(result, check, severity="warning"):
    return {file for finding in found(result, check, severity) for file in finding.files}


def test_a_clean_set_loses_nothing_and_is_only_too_small(sets):
    dataset = load_dataset(*sets.all)
    assert dataset.labelled.to_numpy().tolist() == sets.labelled.assign(chosen_by="").to_numpy().tolist()
    assert dataset.pool_table["patient"].tolist() == sets.pool["patient"].tolist()
    assert set(dataset.pool_table["label"]) == set(dataset.test["excluded"]) == {""}
    assert [finding.check for finding in audit_dataset(dataset).findings if finding.severity != "info"] == ["test_size"]


@pytest.mark.parametrize("copy", [shutil.copy, resave])
def test_copies_within_and_across_the_sets(sets, copy):
    labelled, pool, test = (table["file"].tolist() for table in sets.all)
    pairs = [(labelled[0], labelled[1]), (labelled[2], test[3]), (labelled[3], pool[0])]
    pairs += [(test[0], test[1]), (test[2], pool[1]), (pool[2], pool[3])]
    for pair in pairs:
        copy(*pair)
    dataset = load_dataset(*sets.all)
    assert dataset.labelled["file"].tolist() == [labelled[0], *labelled[2:]]
    assert dataset.test["excluded"].tolist() == ["", COPY_OF_TEST, "", COPY_OF_LABELLED, "", ""]
    assert dataset.left_pool["excluded"].tolist() == [COPY_OF_LABELLED, COPY_OF_TEST, COPY_IN_POOL]
    assert dataset.pool == [pool[2], *pool[4:]]
    findings = found(audit_dataset(dataset), "duplicates")
    assert {frozenset(finding.files) for finding in findings} == {frozenset(map(str, pair)) for pair in pairs}
    assert ["two labels" in finding.message for finding in findings] == [True] + [False] * 5
    assert all(("(1 exactly" in finding.message) == (copy is shutil.copy) for finding in findings)


def test_an_archive_as_the_pool_is_no_duplicate(sets, monkeypatch):
    monkeypatch.chdir(sets.root)
    dataset = load_dataset("labelled", sets.root, "test")
    assert dataset.pool == sets.pool["file"].tolist()
    assert not found(result := audit_dataset(dataset), "duplicates")
    assert len(named(result, "pool_overlap", "info")) == 12


def test_patients_stay_on_one_side_and_out_of_the_messages(sets):
    sets.test.loc[0, "patient"] = sets.pool.loc[0, "patient"] = "PHANTOM-1 "
    sets.pool.loc[1, "patient"], sets.pool.loc[2, "patient"] = "phantom-205", "phantom-2"
    dataset = load_dataset(*sets.all)
    assert dataset.test["excluded"].tolist() == [LABELLED_PATIENT] + [""] * 5
    assert dataset.left_pool["excluded"].tolist() == [TEST_PATIENT] * 2
    result = audit_dataset(dataset)
    involved = [sets.labelled["file"][1], *sets.test["file"][[0, 5]], *sets.pool["file"][:2]]
    assert named(result, "patient_overlap") == set(map(str, involved))
    assert "phantom-" not in result.to_json().lower()


def test_a_copy_passes_on_its_patient(sets):
    resave(sets.labelled["file"][0], sets.test["file"][0])
    test = sets.test.assign(patient=["p", "p", "a", "b", "c", "d"])
    assert load_dataset(sets.root / "labelled", None, test).test["excluded"][1] == LABELLED_PATIENT


@pytest.mark.parametrize("by_pattern", [False, True])
def test_patients_of_folders_come_from_names_or_headers(tmp_path, by_pattern):
    places = ["l/a/1", "l/b/2", "t/a/1", "t/b/3", "p/3", "p/deep/4"]
    for seed, place in enumerate(places):
        (file := tmp_path / f"{place}_x.dcm").parent.mkdir(parents=True, exist_ok=True)
        saved(dicom(np.asarray(draw_phantom(seed, size=48).image), PatientID="Anonymous" if by_pattern else place[-1]))(
            file
        )
    pattern = r"^(\d+)_" if by_pattern else None
    dataset = load_dataset(
        *(tmp_path / name for name in "lpt"), options=sheet_options(patient_pattern=pattern), min_labels=1
    )
    assert dataset.test["excluded"].tolist() == [LABELLED_PATIENT, ""]
    assert dataset.pool_table["patient"].tolist() == ["4"]


def test_a_half_filled_sheet_of_suggestions_is_a_labelled_set(sets):
    sheet = pd.concat([sets.pool.assign(label="", patient=[f"00{n}" for n in range(6)]), sets.labelled]).assign(
        score=0.5
    )
    write_csv(sheet, file := sets.root / "next.csv")
    edited = file.read_text().replace(",,'000", ",Opacity ,'000").replace(",", ";").replace("0.5", "0,5")
    file.write_bytes(edited.replace("\n", "\r\n").encode("utf-8-sig"))
    sets.test.loc[0, "patient"] = "001"
    dataset = load_dataset(file, sets.root / "pool", sets.test)
    assert dataset.labelled["label"].value_counts().to_dict() == {"opacity": 4, "normal": 3}
    assert dataset.pool_table["patient"].tolist() == ["002", "003", "004", "005"]
    assert load_dataset(file).pool == sets.pool["file"].tolist()[1:]


def test_blank_test_rows_never_train_and_lost_pool_rows_are_listed(sets):
    sets.test.loc[0, "label"] = None
    write_csv(pd.concat([sets.labelled, pd.DataFrame({"file": ["later.png"]})]), sets.root / "labels.csv")
    dataset = load_dataset(sets.root / "labels.csv", None, sets.test)
    assert (dataset.pool, len(dataset.test), list(dataset.unreadable)) == ([], 5, [sets.root / "later.png"])


def test_training_stops_at_all_obstacles_and_the_audit_lists_them(sets):
    broken = [sets.root / "labelled" / "normal" / f"broken-{n}.png" for n in range(30)] + [sets.test["file"][0]]
    for file in (*broken, sets.pool["file"][0]):
        file.write_bytes(b"")
    resave(*(torn := sets.labelled["file"][[0, 5]].tolist()))
    inputs = sets.root / "labelled", sets.root / "pool", sets.test.assign(label=["Normal"] * 5 + ["other"])
    with pytest.raises(InputError) as raised:
        load_dataset(*inputs)
    assert all(str(file) in str(raised.value) for file in broken + torn)
    assert "['other']" in str(raised.value)
    result = audit(*inputs, filter="none")
    assert named(result, "unreadable", "error") == set(map(str, broken))
    assert named(result, "duplicates", "error") == set(map(str, torn))
    assert named(result, "unreadable") == {str(sets.pool["file"][0])}


@pytest.mark.parametrize("rows", ["", "lost.png,x\n", "labelled/normal/north-00000,x\nlost.png,y\n"])
def test_a_faulty_sheet_is_a_finding(sets, rows):
    (sheet := sets.root / "labels.csv").write_text(f"file,label\n{rows}")
    for others in ([], [sets.pool, sets.test]):
        assert found(audit(sheet, *others, filter="none"), "sheet", "error")


def test_a_test_set_that_is_the_labelled_set_cannot_be_scored(sets):
    assert found(audit(sets.labelled, test=sets.labelled, filter="none"), "test_size", "error")


def test_ids_that_only_their_zeros_keep_apart_are_pointed_out(sets):
    sets.labelled.loc[0, "patient"], sets.test.loc[:1, "patient"] = "12", ["0012", "012"]
    assert len(named(audit_dataset(load_dataset(*sets.all)), "patient_ids")) == 3


def test_blank_and_inverted_images(sets):
    pool = sets.pool["file"].tolist()
    Image.new("L", (90, 90)).save(pool[0])
    Image.new("RGB", (90, 90), "white").save(pool[1])
    ImageOps.invert(Image.open(pool[2])).save(pool[2])
    result = audit_dataset(load_dataset(*sets.all))
    assert named(result, "blank") == set(map(str, pool[:2]))
    assert named(result, "inverted") == {str(pool[2])}
    assert not found(result, "duplicates")


def test_the_json_and_the_display(sets, tiny):
    sets.labelled["label"] = sets.labelled["label"].replace("opacity", "<script>")
    shutil.copy(sets.labelled["file"][0], sets.root / "pool" / "a&lt;.png")
    result = audit(sets.labelled, sets.root / "pool", sets.test[:3], **tiny)
    findings = json.loads(result.to_json())["findings"]
    assert {tuple(finding) for finding in findings} == {("check", "severity", "message", "files")}
    assert "pool_distance" in [finding["check"] for finding in findings]
    assert "<script>" in str(result) and "<script>" not in result._repr_html_()
    assert "a&amp;lt;.png" in result._repr_html_()


def test_repeated_patients_raise_no_false_alarms():
    rng, patients = np.random.default_rng(0), np.repeat(np.arange(24), 5)
    films = np.stack([draw_phantom(seed, size=32).image for seed in range(24)])[patients] + rng.normal(
        0, 1, (120, 32, 32)
    )
    values = np.stack([descriptor(Image.fromarray(film.clip(0, 255).astype(np.uint8))) for film in films])
    table = pd.DataFrame({"patient": patients.astype(str), "role": "labelled", "descriptor": range(120)})
    table["source"] = (patients % 3).astype(str)

    def alarm_rate(table, shuffles):
        labels = [rng.permutation(24)[patients] < 10 for _ in range(shuffles)]
        return np.mean([any(p.alarm for p in run_probes(table.assign(label=y), values).values()) for y in labels])

    assert alarm_rate(table, 200) <= 0.05
    assert alarm_rate(table.assign(patient=""), 10) > 0.5


def test_real_films_have_three_duplicates_and_a_shortcut(shared):
    index = read_labels(shared / "cxr" / "index.csv")
    result = audit_dataset(dataset := inspect_dataset(index))
    pairs = {"67D83085", "0489F840", "2658_001", "2658_002", "A18A1AFA", "A5484B63"}
    assert {file[-12:-4] for file in named(result, "duplicates")} == pairs
    assert not found(result, "inverted") and not found(result, "blank")
    groups = dataset.images.groupby(["source", "label"])
    few = pd.concat(
        [groups.get_group(key).sample(40, random_state=0) for key in [("cohen", "covid"), ("nih", "normal")]]
    )
    assert [probe.alarm for probe in run_probes(few, dataset.descriptors).values()] == [True] * 3


def test_a_shortcut_in_one_set_is_said_to_lie_there(tmp_path):
    labelled = write_phantoms(tmp_path, 12, 8, size=32)
    labelled.loc[labelled["label"] == "opacity", "source"] = "south"
    test = write_phantoms(tmp_path, 30, 30, first_seed=100, size=32)
    result = audit(labelled, None, test, filter="none")
    (finding,) = [finding for finding in result.findings if finding.check == "source"]
    assert result.probes["source"].auc < 0.6 and result.probes["source"].by_set == {"labelled": 1, "test": 0.5}
    assert "predicts the label in the labelled set (AUC 1.00 there" in finding.message
