"""Resuming, other people's sheets, the test set, the model's part, and the command at the end."""

import os
import shlex
import shutil

import pandas as pd
import pytest
from PIL import Image

from ssdl_fastai.core.messages import InputError
from ssdl_fastai.data.tables import read_labels
from ssdl_fastai.label.advice import Advice, Choice
from ssdl_fastai.label.adviser import Adviser
from ssdl_fastai.label.background import follow, task_of
from ssdl_fastai.label.ending import command_line, obstacles, train_arguments
from ssdl_fastai.label.session import Changed
from ssdl_fastai.workflow.recipes import get_recipe

PATTERN = r"-?(p\d+)_"  # a command line could take it for an option


def is_sick(file):
    return int(file.name[1:3]) % 2


def go(session, n, answer=lambda file: (is_sick(file),)):
    """Answer the next `n` images, or all that are left."""
    done = []
    while len(done) < n and (queue := session.state()["queue"]):
        session.answer(file := session.view.files.get(queue[0]["id"]), answer(file))
        done.append(file)
    return done


def patients(files):
    return {os.path.basename(file)[:3] for file in files}


def test_the_shortest_command_resumes(sit):
    session = sit(["opacity", "normal", "never seen"], patient_pattern=PATTERN).session
    done = go(session, 5) + go(session, 2, lambda file: None)
    session = (sitting := sit(())).session
    assert session.answers.form.names == ["opacity", "normal", "never seen"]
    assert sitting.options.patient_pattern == PATTERN
    assert [session.view.files.get(item["id"]) for item in session.view.history()] == done[::-1]
    assert len(rest := go(session, 99)) == 33 and set(rest).isdisjoint(done)


def test_the_folder_may_move_and_be_named_through_a_link(sit, tmp_path, tmp_path_factory):
    go(sit().session, 5)
    moved = shutil.copytree(tmp_path, tmp_path_factory.mktemp("elsewhere") / "moved")
    (moved.parent / "link").symlink_to(moved / "images")
    assert len(go(sit((), moved / "labels.csv", pool=moved.parent / "link").session, 99)) == 35
    assert len(read_labels(moved / "labels.csv")) == 40


def test_someone_elses_sheet_keeps_its_rows_and_tells_its_patients(sit, tmp_path):
    rows = ["p00_a;Normal;7;ok", "p00_b;;7;", "P01_A.png;opacity;8;größer", "p02_a;unsure;9;"]
    text = "\r\n".join(["Ward 3", "Image;Diagnosis;Patient ID;Note", *rows, ""])
    (sheet := tmp_path / "sheets/theirs.csv").parent.mkdir()
    sheet.write_bytes(text.encode("cp1252"))
    sitting = sit((), sheet, test_size=36, columns={"label": "Diagnosis"})
    assert sitting.session.answers.form.names == ["Normal", "opacity"]
    assert sheet.read_bytes() == text.encode("cp1252")
    assert {file.stem for file in set(sitting.session.worklist.pool) - set(sitting.session.answers.test.rows)} == {
        "p00_a",
        "p00_b",
        "p01_a",
        "p02_a",
    }
    assert len(go(sitting.session, 99)) == 37
    lines = sheet.read_bytes().decode("cp1252").split("\r\n")
    assert [";".join(line.split(";")[:4]) for line in lines] == text.replace("p00_b;", "p00_b;Normal").split("\r\n")
    assert obstacles(sitting)[0].startswith("The class 'opacity' needs 2")
    assert {"--images", "--label-column"} <= {*train_arguments(sitting)}


def test_a_sheet_of_suggestions_comes_first_and_adds_to_its_labels(sit, tmp_path, images):
    (tmp_path / "first.csv").write_text("file,label\np00_a,normal\np01_a,opacity\n")
    (tmp_path / "next.csv").write_text("file,label,chosen_by,adds_to\np09_b,,model,first.csv\np04_a,,model,first.csv\n")
    session = sit((), "next.csv").session
    assert session.known().answers == {images / "p00_a.png": (0,), images / "p01_a.png": (1,)}
    assert [file.stem for file in go(session, 2)] == ["p09_b", "p04_a"]
    assert len(go(session, 99)) == 36
    assert read_labels(tmp_path / "next.csv")["chosen_by"].value_counts()["model"] == 2


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("name,age\nx,3\n", {}, "no header row"),
        ("file,label\n", {"classes": ()}, "two or more --classes"),
        ("file,label\n", {"classes": ("normal", "Normal")}, "two or more --classes"),
        ("file,label\n", {"findings": "Edema"}, "not both"),
        ("file,label\n", {"classes": (), "findings": "Path"}, "another column"),
        ("file,label\n", {"classes": (), "findings": "=A"}, "formula"),
        ("file,label\n", {"classes": ("normal", "a|b")}, "joins several"),
        ("file,label\n", {"test_size": 20, "patient_pattern": PATTERN}, "none to train on"),
        ("file,label\n", {"test_size": 2.5}, "whole number"),
        ("file,A,B\np00_a,x,\np01_a,,x\n", {"classes": (), "findings": ["A", "B"]}, "blank means absent"),
    ],
)
def test_a_refusal_names_its_cause_and_leaves_the_sheet(sit, tmp_path, content, options, message):
    (tmp_path / "labels.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        sit(**options)
    assert (tmp_path / "labels.csv").read_text() == content
    assert not (tmp_path / "labels-test.csv").exists()


def test_hostile_names_come_back_as_they_were(sit, tmp_path, images):
    names = ["=cmd().png", 'a,b;"c".png', "line\nbreak.png", " space.png", "'quote.png", os.fsdecode(b"caf\xe9.png")]
    files = [file.rename(tmp_path / name) for file, name in zip(sorted(images.iterdir()), names, strict=False)]
    classes = ["=1+1", "1-2", "<b>é</b>"]
    session = sit(classes, pool=files).session
    for number, file in enumerate(files):
        session.answer(file, (number % 3,))
    table = read_labels(tmp_path / "labels.csv")
    assert list(table["file"]) == files and list(table["label"]) == classes * 2
    assert ",=" not in (text := (tmp_path / "labels.csv").read_text()) and "\n=" not in text
    session.answers.labels.journal.path.unlink()
    assert not sit((), pool=files).session.state()["queue"]


def test_findings_are_read_by_train_and_one_may_be_added(sit, tmp_path):
    session = sit((), findings=["Effusion", "Nodule"]).session
    first, second = go(session, 1, lambda _: (1, 0)) + go(session, 1, lambda _: (0, -1))
    session = sit((), findings="Edema").session
    session.answer(second, (0, 1, 1), was=(0, -1, -1))
    assert session.answers.given[first] == (1, 0, -1) and session.state()["counts"] == [1, 1, 1]
    labels = read_labels(tmp_path / "labels.csv", findings=session.answers.form.names)["label"]
    assert list(labels) == ["Effusion|no Nodule|Edema?", "no Effusion|Nodule|Edema"]
    with pytest.raises(InputError, match="holds findings"):
        sit()


def test_a_second_tab_cannot_change_an_answer_that_it_has_not_seen(sit):
    session = sit().session
    first, second = go(session, 2, lambda _: (0,))
    for act in (lambda: session.answer(first, (1,)), lambda: session.answer(first, None), lambda: session.undo(first)):
        with pytest.raises(Changed):
            act()
    session.answer(second, (0,))
    session.undo(second)
    assert (
        session.answers.given == {first: (0,)} and session.view.files.get(session.state()["queue"][0]["id"]) == second
    )


def test_advice_changes_only_what_the_page_has_not_loaded(sit):
    session = sit().session
    before, wanted = list(session.worklist.queue), session.worklist.pool[-3:]
    session.take(Advice(choice=Choice(wanted)))
    assert go(session, 5) == before[:2] + wanted
    assert list(pd.read_csv(session.answers.labels.path)["chosen_by"]) == ["random"] * 2 + ["model"] * 3


def test_the_test_set_comes_first_in_random_order_and_stays(sit):
    session = sit(test_size=8, patient_pattern=PATTERN).session
    test, first = set(session.answers.test.rows), go(session, 3)
    session = sit((), test_size=12, seed=1).session
    order = first + go(session, 5)
    assert set(session.answers.test.rows) == set(order) == test and order != sorted(order) and len(patients(test)) == 8
    assert patients(rest := go(session, 99)).isdisjoint(patients(test)) and len(rest) == 24
    assert set(session.known().answers) == set(rest)
    assert set(sit(sheet="other.csv", test_size=8, seed=1, patient_pattern=PATTERN).session.answers.test.rows) != test


def test_the_model_sees_no_test_patient_and_offers_no_copy(sit, images, tiny):
    session = sit(test_size=4, patient_pattern=PATTERN).session
    tested, other = (
        go(session, 4)[0],
        next(file for file in session.worklist.pool[::-1] if file not in session.answers.held_out),
    )
    for name, file in (("p90_a.bmp", tested), ("p91_a.bmp", other)):
        Image.open(file).save(images / name)
    (images / "p92_a.png").write_text("broken")
    session = sit(()).session
    adviser = Adviser(task_of(session, get_recipe(**tiny | {"size": 32})))
    while not (advice := adviser.step(session.known())).is_done:
        session.take(advice)
    session.worklist.queue.clear()
    session.take(advice)
    done = []
    while more := go(session, 4):
        session.take(adviser.step(session.known()))
        done += more
        if len(done) == 24:
            assert session.state()["settling"]["answers"] == 10
    assert patients(adviser.candidates.rows).isdisjoint({"p90", *patients(session.answers.test.rows)})
    assert len(done) == 32 and len({other, images / "p91_a.bmp"} & set(done)) == 1
    assert session.state()["unreadable"]["count"] == 1
    assert (pd.read_csv(session.answers.labels.path)["chosen_by"] == "model").sum() > 16


def test_an_exact_copy_is_not_asked_about_before_the_model_is_up(sit, images):
    shutil.copy(images / "p00_a.png", images / "p50_a.png")
    assert len(go(sit().session, 99)) == 40


def test_labelling_goes_on_when_the_model_fails(sit):
    def advise(known):
        raise InputError("no weights")

    follow(session := sit().session, advise)
    assert "no weights" in session.state()["troubles"][0] and len(go(session, 3)) == 3


def test_the_command_trains_and_leaks_nothing_of_a_half_labelled_test_set(sit, tmp_path, ssdl, tiny):
    sitting = sit((), "it's $HOME.csv", 6, patient_pattern=PATTERN, findings=["Opacity", "side, a"])
    session = sitting.session

    def answer(file):
        return is_sick(file), int("_a" in file.name)

    go(session, 4, answer)
    session.put_off_test(True)
    go(session, 10, answer)
    assert obstacles(sitting) == []
    done = ssdl(
        *shlex.split(command_line(train_arguments(sitting, "default", tiny | {"size": 32, "filter": "none"})))[1:]
    )
    assert done.status == 0, done.err
    used, tested = (pd.read_csv(tmp_path / "it's $HOME-run" / name) for name in ("used-images.csv", "used-test.csv"))
    assert len(used) == 28 and len(tested) == 4
    assert patients(used["file"]).isdisjoint(patients(session.answers.test.rows))
