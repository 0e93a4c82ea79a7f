"""Findings, and the options that choose a sheet's rows and find its images."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from PIL import Image

from ssdl_fastai.core.messages import InputError
from ssdl_fastai.core.text_tables import write_csv
from ssdl_fastai.data import dataset, file_names, patients
from ssdl_fastai.data.dataset import LABELLED_PATIENT, TEST_PATIENT, load_dataset
from ssdl_fastai.data.earlier_labels import adding_to
from ssdl_fastai.data.options import USUAL, sheet_options
from ssdl_fastai.data.sets import pool_files
from ssdl_fastai.data.tables import column_values, label_table, read_labels
from ssdl_fastai.pixels.phantoms import draw_phantom


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def touch(*names):
    for name in names:
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).touch()


def sheet(header, *rows, name="sheet.csv", first=0):
    "A sheet whose files are numbered."
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(f"file,{header}\n" + "".join(f"{n}.png,{row}\n" for n, row in enumerate(rows, first)))
    return name


def answers(header, *rows, findings, **options):
    touch(*(f"{n}.png" for n in range(len(rows))))
    table = read_labels(sheet(header, *rows), findings=findings, **options)
    labels = {int(file.stem): label for file, label in table[["file", "label"]].to_numpy()}
    return [labels.get(row, "") for row in range(len(rows))]


@pytest.mark.parametrize(
    ("label", "cells"),
    [
        ("Edema", ["edema ", "Mass|Edema", '"Mass, Edema"', "Mass; Edema", "Mass and edema", "Lung/Edema/Acute"]),
        ("Edema", ["\"['Mass', 'Edema']\"", "Mass+Edema", "no Mass|Edema"]),
        ("no Edema", ["No Finding", "Mass", "none", "no edema", "Non-Edema", "Lymphedema", "Mass|no Edema"]),
        ("", ["", "todo", "N/A", "Edema?", "Mass|Edema?", "mild edema", "Edmea", "Edemas", "Edema|no Edema"]),
    ],
)
def test_a_joined_column(label, cells):
    assert answers("finding", *["Edema"] * 12, *cells, findings="Edema")[12:] == [label] * len(cells)


@pytest.mark.parametrize("findings", [["Viral", "Pneumonia/Viral", "No Finding"], ["Opacity", "Lung Opacity", "=A, b"]])
def test_labels_that_we_wrote_read_back(findings):
    rows = ["1,0,-1", "0,1,0", "-1,0,1", "0,-1,-1"]
    answers(",".join(f'"{name}"' for name in findings), *rows, findings=findings)
    write_csv(table := read_labels("sheet.csv", findings=findings), "used.csv")
    for source in ("used.csv", table):
        assert read_labels(source, findings=findings).equals(table)
    assert read_labels("used.csv", findings=findings[1])["label"].str.startswith("no ").tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("header", "rows", "labels"),
    [
        ("Sex,No Finding,Edema,Mass", ["1,,1.0,", "0,1.0,,", "1,,,0.0", "0,,-1.0,1.0", "1,,,"], "+--  "),
        ("Sex,Edema,Mass", ["1,x,", "0,,x", "1,,"], "+- "),
        ("Edema,Mass", ["yes,", ",1", "FALSE,1", ","], "+ - "),
        ("No Finding,Edema,made_in", [",1,/a", "1,,/a"], "+ "),
        ("Edema,label", ["1,abnormal", ",abnormal", "0,normal"], "+ -"),
        ("Edema,label", ["0,", ",Edema", ",No Finding"], "-+-"),
        ("No Finding,Edema", ["0,1E+00", "0,0E-01", "0,−1.0", "1,NA", "1,#REF!", '0,"1,00"'], "+- - +"),
        ("No Finding,Edema", ["１．０,", ",１．０", ",－１"], "-+ "),
        ("No Finding,Edema", ["1,", "see note,", ",1"], "- +"),
        ("No Finding,Edema,Mass", [",,see note", ",1,", *[",,1"] * 20], " +" + "-" * 20),
        ("Edema,Mass", [",see note", "1,", *[",0"] * 20], " +" + " " * 20),
        ("Edema,notes", [",unsure", ",blurred", *["x,"] * 40], "  " + "+" * 40),
        ("Edema", ["+", "-", "?"], "+- "),
        ("Target", ["1", "0", ""], "+- "),
    ],
)
def test_what_a_blank_means(header, rows, labels):
    words = {"+": "Edema", "-": "no Edema", " ": ""}
    assert answers(header, *rows, findings="Edema") == [words[sign] for sign in labels]


@pytest.mark.parametrize(
    ("header", "rows", "finding", "message"),
    [
        ("finding", ["Effusion|Mass", "Mass"], "Efusion", "Did you mean 'Effusion'. It has: Mass, Effusion"),
        ("finding", ["Pleural Effusion", "Mass"], "Effusion", "Did you mean 'Pleural Effusion'"),
        ("Age,Edema,Mass", ["61,1,0", "5,0,"], "Edena", "Did you mean 'Edema'. It has: Edema, Mass"),
        ("label,Edema", ["1,1", "0,0"], "Edena", "Did you mean 'Edema'"),
        ("Age,Edema,Mass", ["61,1,0", "5,0,"], None, "--finding NAME from: Edema, Mass"),
        ("Edema,Mass", ["1,0", "0,"], "Edema,Mass", "once for each"),
        ("finding", ["Effusion|Mass", "Mass"], None, "--finding"),
        ("Edema", ["1", "2"], "Edema", "row 3: 2"),
        ("Edema", ["1", "0"], ["Edema", "no edema"], "is the absence of"),
        ("Edema,edema", ["1,0"], "Edema", "two 'Edema' columns"),
    ],
)
def test_a_slip_is_refused_with_the_real_names(header, rows, finding, message):
    with pytest.raises(InputError, match=message):
        answers(header, *rows, findings=finding)


def test_class_folders_and_frames_give_findings():
    touch("lab/normal/0.png", "lab/edema/1.png", "lab/edema+mass/2.png")
    labels = ["Edema|no Mass", "Edema|Mass", "no Edema|no Mass"]
    assert read_labels("lab", findings=["Edema", "Mass"])["label"].tolist() == labels
    frame = pd.DataFrame({"Path": ["1", "2", "0", "9"], "Edema": [True, True, False, True], "Mass": [0.0, 1, 0, None]})
    table = read_labels(frame, findings=["Edema", "Mass"], images="lab", skip_missing=True)
    assert table.equals(read_labels(Path("lab").absolute(), findings=["Edema", "Mass"]))


def test_a_later_sheet_may_lack_some_of_a_models_findings():
    touch("0.png", "1.png")
    options = USUAL.after(sheet_options({"patient": "MRN"}, findings=["Edema", "Mass"], where="view=L"))
    table = label_table(sheet("Edema,MRN", "1,a", "0,b"), options)
    assert table[["label", "patient"]].to_numpy().tolist() == [["Edema|Mass?", "a"], ["no Edema|Mass?", "b"]]
    assert label_table(sheet("label", "No Finding"), options)["label"].tolist() == ["no Edema|no Mass"]
    with pytest.raises(InputError, match="no finding 'Edema'"):
        label_table(sheet("label", "sick", "well"), options)


def test_missing_files_are_refused_briefly_or_counted(capsys):
    touch("0.png")
    with pytest.raises(InputError, match=r"(?s)--images.*--skip-missing.*and 994 more") as raised:
        read_labels(sheet("label", *"ab" * 500))
    assert len(str(raised.value)) < 400
    assert len(read_labels("sheet.csv", skip_missing=True)) == 1
    assert "skipping 999 of 1,000" in capsys.readouterr().err
    with pytest.raises(InputError, match="None of its files"):
        read_labels(sheet("label", "a", first=1), skip_missing=True)


def test_images_in_several_folders():
    touch("one/deep/0.png", "two/1.png", "three/1.png", "own/5.png")
    name = sheet("label", "a", "b", name="sheets/sheet.csv")

    def folders(name, *images, **options):
        return [file.parent.name for file in read_labels(name, images=images, **options)["file"]]

    assert folders(name, "one", "two", "one/deep") == ["deep", "two"]
    assert folders(sheet("label", "a", "b"), "one", skip_missing=True) == ["deep"]
    assert folders(sheet("label", "a", name="own/test.csv", first=5), "one") == ["own"]
    for ambiguous, images in ((name, ["one", "two", "three"]), (name, ["."]), ("three/sheet.csv", ["one", "two"])):
        with pytest.raises(InputError, match=r"(?s)ambiguous.*1.png could be .*1.png or .*1.png"):
            folders(sheet("label", "a", "b", name=ambiguous), *images, skip_missing=True)
    with pytest.raises(InputError, match="images must be a folder"):
        folders(name, "four")


@pytest.mark.parametrize("folder", ["CheXpert-v1.0/train", "renamed/train", "batch 2 (train 1)"])
def test_only_the_folders_above_a_patients_may_differ(folder):
    touch(f"{folder}/patient00001/study1/view1.jpg", f"{folder}/patient00002/study1/view1.jpg", "train/cat/1.jpg")
    rows = [f"CheXpert-v1.0/train/patient0000{n}/study1/view1.jpg,a\n" for n in (1, 2, 3)]
    Path("sheet.csv").write_text("".join(["Path,label\n", *rows, "valid/cat/1.jpg,a\n"]))
    table = read_labels("sheet.csv", images=[folder, "train"], skip_missing=True)
    assert table["patient"].tolist() == ["patient00001", "patient00002"]


def test_chexperts_own_layout_needs_no_walk_of_its_folders(monkeypatch):
    touch(name := "CheXpert/train/patient00001/study1/view1.jpg")
    Path("CheXpert/train.csv").write_text(f"Path,label\n{name},a\n")
    monkeypatch.setattr(file_names, "walk_files", lambda *_, **__: pytest.fail("The folders were walked"))
    assert read_labels("CheXpert/train.csv")["file"].tolist() == [Path(name).absolute()]


def test_an_id_in_a_files_name_is_pointed_out(capsys):
    touch("patient9/a/person1_x.png", "patient9/b/person2_x.png")
    assert read_labels("patient9")["patient"].tolist() == ["", ""]
    assert r"--patient-pattern 'person(\d+)'" in capsys.readouterr().err


def test_a_sample_finds_dicom_files_that_are_named_as_pictures(monkeypatch):
    monkeypatch.setattr(patients, "_SAMPLE", 2)
    monkeypatch.setattr(patients, "tagged_patient", lambda file: f"P{file.stem}")
    touch(*(f"{n}.png" for n in range(6)))
    assert read_labels(sheet("label", *"ababab"))["patient"].tolist() == [f"P{n}" for n in range(6)]


def test_conditions(capsys):
    rows = ["A,PA,1.0", "B,ap ,1", "C,L,1", "D,PA,2", "E,,1"]

    def kept(where):
        return "".join(read_labels(sheet("label,View Position,fold", *rows), where=where)["label"])

    touch(*(f"{n}.png" for n in (0, 1, 3, 4)))
    assert kept(["view_position=PA,AP", "fold=1"]) == kept({"View Position": ["PA", "AP"], "fold": 1}) == "AB"
    assert re.search(r"(?s)whose view position is L, \(blank\).*keeping 2 of 5", capsys.readouterr().err, re.I)
    assert kept("View Position=,Ap,supine") == "BE"
    assert "View Position=supine" in capsys.readouterr().err
    slips = {"View=PA": "Did you mean 'View Position'", "fold=3": "That column has: 1, 1.0, 2", "fold": "COLUMN=VALUE"}
    for where, message in [*slips.items(), (["label=A", "fold=2"], "at once")]:
        with pytest.raises(InputError, match=message):
            kept(where)
    assert [file.name for file in pool_files("sheet.csv", sheet_options(where="fold=2"))] == ["3.png"]
    assert [*column_values("sheet.csv", "fold", sheet_options(where="label=A,B")).values()] == ["1", "1"]


def test_suggestions_replay_the_options_of_the_sheet_that_they_add_to(tmp_path):
    touch(*(f"project/scans/{n}.png" for n in (0, 1, 3, 4, 5)), "project/other/0.png")
    sheet("Dx,view", "Edema,PA", "Mass,L", "Mass,PA", "Mass|Edema?,PA", name="project/own.csv")
    findings = ["Edema", "Mass"]
    options = sheet_options({"label": "Dx"}, None, "project/scans", "view=PA", True, findings)
    rows = {"file": [tmp_path / f"project/scans/{n}.png" for n in (3, 4, 5)], "Edema": ["0", "1", ""], "Mass": ""}
    link = adding_to(tmp_path / "project/own.csv", options) | {"made_in": tmp_path / "project", "chosen_by": "Model"}
    write_csv(pd.DataFrame(rows | link), "project/next.csv")
    Path("project").rename("moved")
    table = read_labels("moved/next.csv", findings=findings)
    assert [(file.name, label, who) for file, label, *_, who in table.to_numpy()] == [
        ("0.png", "Edema|no Mass", ""),
        ("3.png", "no Edema|Mass", "model"),
        ("4.png", "Edema|Mass?", "model"),
    ]
    with pytest.raises(InputError, match="--finding"):
        read_labels("moved/next.csv")


@pytest.fixture
def scans():
    Path("scans").mkdir()
    for n in range(10):
        draw_phantom(n, size=48).image.save(f"scans/{n}.png")


def test_no_patient_leaks_through_a_dropped_row(scans):
    header = "Finding Labels,Patient ID,view"
    labelled = sheet(header, "Edema,1,PA", "Edema,2,PA", "Mass,3,PA", "Mass,4,PA", "Mass,5,L")
    test = sheet(header, "Edema,5,PA", "Mass,6,PA", "Mass,6,L", "Mass,1,PA", name="test.csv", first=5)
    pd.read_csv(test).assign(chosen_by=["model", "", "", "random"]).to_csv(test, index=False)
    pool = sheet("Patient ID", "6", name="pool.csv", first=9)
    found = load_dataset(labelled, ["scans", pool], test, options=sheet_options(where="view=PA", findings="Edema"))
    assert found.test["excluded"].tolist() == ["", "", LABELLED_PATIENT]
    assert found.images["chosen_by"][found.images["chosen_by"] != ""].tolist() == ["model", "random"]
    left = found.left_pool
    assert sorted(file.stem for file in left["file"][left["excluded"] == TEST_PATIENT]) == ["4", "7", "9"]
    assert not found.pool and found.findings == ("Edema",)


def test_copies_complete_each_other_and_each_finding_needs_both_answers(scans):
    Image.open("scans/0.png").save("scans/1.png", compress_level=1)
    options, rest = sheet_options(findings=["Edema", "Mass"]), ["1,1", "0,0", "0,0", ","]
    found = load_dataset(sheet("Edema,Mass", "1,-1", "-1,1", *rest), options=options)
    assert found.labelled["label"].tolist() == ["Edema|Mass"] * 2 + ["no Edema|no Mass"] * 2
    assert repr(found) == "Labelled: 4 (Edema in 2 of 4, Mass in 2 of 4). Unlabelled: 1."
    for first, message in (
        (["1,1", "0,1"], "copies with different labels"),
        (["1,0", "1,"], "'Mass' needs 2 .* with it"),
    ):
        with pytest.raises(InputError, match=message):
            load_dataset(sheet("Edema,Mass", *first, *rest), options=options)


def test_a_large_faulty_sheet_is_refused_before_its_images_are_read(monkeypatch):
    monkeypatch.setattr(dataset, "_QUICKLY_READ", 10)
    touch(*(f"{n}.png" for n in range(50)))
    with pytest.raises(InputError, match="--finding") as raised:
        load_dataset(sheet("Finding Labels", *(f"Mass|{n}" for n in range(50))))
    assert "empty" not in str(raised.value) and len(str(raised.value)) < 2000


def test_a_study_in_two_folders_is_ambiguous():
    touch("jpg/p10000001/s50000001/a.jpg")
    shutil.copytree("jpg", "small")
    Path("sheet.csv").write_text("subject_id,study_id,Edema\n10000001,50000001,1.0\n")
    with pytest.raises(InputError, match=r"row 2: s50000001 could be .*jpg.* or .*small"):
        read_labels("sheet.csv", findings="Edema")
    assert len(read_labels("sheet.csv", findings="Edema", images="small")) == 1


def test_missing_studies_are_not_taken_for_other_views():
    Path("sheet.csv").write_text("subject_id,study_id,Edema\n10000001,50000001,1.0\n")
    Path("x-metadata.csv").write_text("dicom_id,ViewPosition\na,PA\n")
    with pytest.raises(InputError, match=r"(?s)--skip-missing.*row 2: s50000001"):
        read_labels("sheet.csv", findings="Edema", where="ViewPosition=PA")
