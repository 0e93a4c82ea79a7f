"""No answer and no edit of the sheet is ever lost."""

import csv
import io
import os
import shutil
from pathlib import Path
from random import Random

import pytest

from ssdl_fastai.label import watching
from ssdl_fastai.label.names import Names
from ssdl_fastai.label.sheet import EditedSheet
from ssdl_fastai.label.store import Store


class Desk:
    def __init__(self, folder):
        self.folder, self.path = folder, folder / "labels.csv"

    def open(self):
        self.store = Store(self.path, Names(self.folder), ["label"])
        return self

    def answer(self, **labels):
        for name, label in labels.items():
            (self.folder / f"{name}.png").touch()
            self.store.answer(self.folder / f"{name}.png", {"label": label} if label else {})
        return self

    def rows(self):
        return list(csv.DictReader(io.StringIO(self.path.read_text("utf-8-sig"), newline="")))

    def save(self, rows, encoding="utf-8", **dialect):
        with self.path.open("w", encoding=encoding, errors="replace", newline="") as file:
            writer = csv.DictWriter(file, list({"file": "", "label": ""} | rows[0]), **dialect)
            writer.writeheader()
            writer.writerows(rows)
        self.store.sync()

    def labels(self):
        return {Path(row["file"]).stem: row["label"] for row in self.rows() if row["label"]}


@pytest.fixture
def desk(tmp_path):
    return Desk(tmp_path).open()


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_answers_stale_saves_and_restarts(desk, seed):
    random, expected, window = Random(seed), {"a": "x"}, None
    desk.answer(a="x")
    for turn in range(40):
        name, label = random.choice("abcdef"), f"class {turn}"
        match random.choice(["answer", "answer", "skip", "undo", "open", "edit", "delete", "save", "restart"]):
            case "answer":
                desk.answer(**{name: label})
                expected[name] = label
            case "skip" if name != "a":
                desk.answer(**{name: ""})
                expected.pop(name, None)
            case "undo":
                desk.answer(**{name: label}).store.undo()
            case "open":
                window = desk.rows()
            case "edit" if window:
                (row := random.choice(window))["label"] = expected[Path(row["file"]).stem] = label
                desk.save(window)
            case "delete" if window and len(window) > 1:
                if expected.get(name := Path((row := window.pop())["file"]).stem) == row["label"]:
                    del expected[name]
                desk.save(window)
            case "save" if window:
                desk.save(window)
            case "restart":
                desk.open()
        assert (desk.labels(), desk.store.trouble) == (expected, "")


def test_a_kill_between_the_journal_and_the_sheet(desk, monkeypatch):
    desk.answer(a="x")
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(watching, "write_atomically", lambda *_: exit())
        desk.answer(b="y")
    assert desk.labels() == {"a": "x"}
    assert desk.open().labels() == {"a": "x", "b": "y"}


def test_a_stale_save_between_two_sittings(desk):
    stale = desk.answer(a="x", b="x").path.read_text()
    desk.answer(c="y", a="y")
    desk.path.write_text(stale.replace("b.png,x", "b.png,z"))
    assert desk.open().labels() == {"a": "y", "b": "z", "c": "y"}


def test_a_second_save_does_not_repeat_the_first_ones_edit(desk):
    window = desk.answer(a="x").rows()
    window[0]["label"] = "by hand"
    desk.save(window)
    desk.answer(a="on the page")
    desk.save(window)
    assert desk.labels() == {"a": "on the page"}


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_bytes(b""), lambda path: path.write_text("file,label")]
)
@pytest.mark.parametrize("between_sittings", [False, True])
def test_a_sheet_that_is_gone_or_emptied_comes_back(desk, harm, between_sittings):
    harm(desk.answer(a="x", b="y").path)
    desk.open() if between_sittings else desk.store.sync()
    assert desk.labels() == {"a": "x", "b": "y"}
    assert "journal" in desk.store.news[-1]


def test_a_sheet_that_is_made_again_keeps_the_order_of_the_answers(desk):
    desk.answer(a="x", b="x").path.unlink()
    assert list(desk.answer(c="y").labels()) == ["a", "b", "c"]


def test_without_the_revision_column_edits_count_and_nothing_goes(desk):
    desk.answer(a="x", b="x")
    desk.save([{"file": "a.png", "label": "y"}])
    assert desk.labels() == {"a": "y", "b": "x"}


def test_a_sheet_without_its_journal_is_enough(desk):
    desk.answer(a="x").store.journal.path.unlink()
    assert desk.open().answer(b="y").labels() == {"a": "x", "b": "y"}


@pytest.mark.parametrize(
    ("separator", "encoding"), [(";", "cp1252"), ("\t", "utf-16"), (",", "utf-8-sig"), (";", "cp1251")]
)
def test_notes_separator_and_encoding_stay(desk, separator, encoding):
    note = "проверить; да" if encoding == "cp1251" else 'größer;\n"sic", ja'
    desk.save([desk.answer(a="x").rows()[0] | {"Notes": note}], encoding, delimiter=separator)
    desk.answer(b="y", a="z")
    rows = list(csv.DictReader(io.StringIO(desk.path.read_bytes().decode(encoding), newline=""), delimiter=separator))
    assert [(row["file"], row["label"], row["Notes"]) for row in rows] == [("a.png", "z", note), ("b.png", "y", "")]


def test_a_save_that_cannot_hold_the_names_loses_nothing(desk):
    desk.answer(肺="肺炎", b="正常")
    desk.save(desk.rows(), "cp1252")
    assert desk.answer(c="肺炎").labels() == {"肺": "肺炎", "b": "正常", "c": "肺炎"}


def test_undo_keeps_a_row_with_a_note_and_never_takes_back_an_edit(desk):
    first, second = desk.answer(a="x", b="x").rows()
    desk.save([first | {"note": "odd"}, second | {"label": "by hand"}])
    desk.store.undo()
    assert [(row["label"], row["note"]) for row in desk.rows()] == [("", "odd"), ("by hand", "")]
    assert not desk.store.steps


def test_a_locked_sheet_catches_up(desk, monkeypatch):
    def locked(*_):
        raise PermissionError(13, "The file is used by another process")

    desk.answer(a="x")
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", locked)
        desk.answer(b="y")
        assert "another process" in desk.store.trouble and desk.labels() == {"a": "x"}
    desk.store.sync()
    assert not desk.store.trouble and desk.labels() == {"a": "x", "b": "y"}


def test_a_sheets_permissions_stay(desk):
    desk.answer(a="x").path.chmod(0o400)
    assert "read-only" in desk.answer(b="y").store.trouble
    desk.path.chmod(0o600)
    assert desk.answer(c="y").path.stat().st_mode & 0o777 == 0o600
    assert len(desk.labels()) == 3


@pytest.mark.parametrize(
    "broken", ['file,label\na.png,"x\n', "file,label\na.png,x,y\n", "a.png,x\n", "file,label,label\na.png,x,y\n"]
)
def test_a_sheet_that_cannot_be_read_is_left_alone(desk, broken):
    desk.answer(a="x").path.write_text(broken)
    assert desk.answer(b="y").store.trouble and desk.path.read_text() == broken
    desk.save([{"file": "a.png", "label": "z"}])
    assert desk.labels() == {"a": "z", "b": "y"}


def test_a_save_during_our_own_write_is_not_overwritten(desk, monkeypatch):
    text, content = desk.answer(a="x").path.read_text(), EditedSheet.content

    def while_saving(sheet):
        monkeypatch.setattr(EditedSheet, "content", content)
        desk.path.write_text(text.replace(",x,", ",by hand,"))
        return content(sheet)

    monkeypatch.setattr(EditedSheet, "content", while_saving)
    assert desk.answer(b="y").labels() == {"a": "by hand", "b": "y"}


def test_a_full_disk_is_an_error_and_leaves_no_answer(desk, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    desk.answer(a="x")
    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os, "fsync", full)
        desk.answer(b="y")
    assert desk.answer(c="y").open().labels() == {"a": "x", "c": "y"}


def test_a_journal_of_format_1_opens(tmp_path):
    shutil.copy(Path(__file__).parents[1] / "stored/journal-format-1.jsonl", tmp_path / "labels.csv.journal")
    desk = Desk(tmp_path).open()
    assert desk.labels() == {"a": "by hand", "b": "opacity"}
    assert desk.store.skipped == {tmp_path / "c.png"}
