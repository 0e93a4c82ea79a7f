"""Each command line in the manual, on phantoms under a made-up sheet in that set's layout."""

import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset

from ssdl_fastai.pixels.phantoms import draw_phantom

PAGE = (Path(__file__).parents[2] / "nbs/manual/public-sets.md").read_text(encoding="utf-8")
COMMANDS = dict(re.findall(r"## (.*)\n\n```sh\nssdl (.*)\n```", PAGE))
OBSERVATIONS = ["No Finding", "Enlarged Cardiomediastinum", "Cardiomegaly", "Lung Opacity", "Lung Lesion", "Edema"]
OBSERVATIONS += ["Consolidation", "Pneumonia", "Atelectasis", "Pneumothorax", "Pleural Effusion", "Pleural Other"]
OBSERVATIONS += ["Fracture", "Support Devices"]


def scan(name, seed):
    (path := Path(name)).parent.mkdir(parents=True, exist_ok=True)
    image = draw_phantom(seed, size=48).image
    if path.suffix != ".dcm":
        return image.save(path, quality=95)
    dicom = Dataset()
    dicom.file_meta, dicom.SOPClassUID, dicom.PatientID = FileMetaDataset(), uid.SecondaryCaptureImageStorage, path.stem
    dicom.set_pixel_data(np.asarray(image), "MONOCHROME2", 8)
    return dicom.save_as(path, enforce_file_format=True)


def write(name, *lines):
    Path(name).write_text("\n".join(lines) + "\n")


def chestxray14():
    findings = ["Effusion|Atelectasis", "No Finding", "Effusion|Mass", "Atelectasis"] * 3
    names = [f"{n // 2 + 1:08}_{n % 2:03}.png" for n in range(12)]
    for n, name in enumerate(names[:10]):
        scan(f"nih/images/{name}", n)
    write(
        "nih/Data_Entry_2017_v2020.csv",
        "Image Index,Finding Labels,Follow-up #,Patient ID,Patient Age,Patient Gender,View Position,"
        "OriginalImage[Width,Height],OriginalImagePixelSpacing[x,y]",
        *(
            f"{name},{findings[n]},{n % 2},{n // 2 + 1},57,M,{'AP' if n == 8 else 'PA'},2682,2749,0.143,0.143"
            for n, name in enumerate(names)
        ),
    )
    labels = [
        "Effusion|Atelectasis",
        "no Effusion|no Atelectasis",
        "Effusion|no Atelectasis",
        "no Effusion|Atelectasis",
    ]
    return [(labels[n % 4], str(n // 2 + 1)) for n in (*range(8), 9)]


def observations(n):
    "Five kinds of report: the fourth is uncertain of both findings, and the fifth has no label at all."
    said = [{"Pleural Effusion": 1, "Edema": 1}, {"No Finding": 1}, {"Pleural Effusion": 1, "Edema": 0}]
    said += [{"Pleural Effusion": -1, "Edema": -1, "Fracture": 1}, {}]
    return dict.fromkeys(OBSERVATIONS, np.nan) | said[n % 5]


def chexpert():
    for split, numbers in (("train", range(15)), ("valid", range(20, 23))):
        rows = []
        for n in numbers:
            for seed, view in enumerate(["Frontal", "Lateral"][: 1 + (n == 0)]):
                path = f"CheXpert-v1.0-small/{split}/patient{n:05}/study1/view{seed + 1}_{view.lower()}.jpg"
                scan(path, n + 100 * seed)
                rows.append({"Path": path, "Sex": "Male", "Age": 68, "Frontal/Lateral": view, "AP/PA": "AP"})
                rows[-1] |= observations(n)
        pd.DataFrame(rows).fillna({} if split == "train" else 0).to_csv(f"CheXpert-v1.0-small/{split}.csv", index=False)
    labels = ["Pleural Effusion|Edema", "no Pleural Effusion|no Edema", "Pleural Effusion|no Edema"]
    return [(labels[n % 5], f"patient{n:05}") for n in range(15) if n % 5 < 3]


def mimic():
    studies = [{"subject_id": 10_000_032 + n // 2, "study_id": 50_414_267 + n} for n in range(12)]
    images = []
    for n, study in enumerate(studies):
        for seed, view in enumerate(["PA" if n % 2 else "AP", "LATERAL"][: 1 + (n < 2)]):
            image = {"dicom_id": f"02aa804e-{n:08x}-{seed:08x}"} | study
            images.append(image | {"ViewPosition": view, "split": "test" if n == 10 else "train"})
            if n < 11:
                scan("mimic/files/p10/p{subject_id}/s{study_id}/{dicom_id}.jpg".format(**image), n + 100 * seed)
    sheets = {
        "chexpert": pd.DataFrame([study | observations(n) for n, study in enumerate(studies)]),
        "metadata": pd.DataFrame(images).drop(columns="split"),
        "split": pd.DataFrame(images).drop(columns="ViewPosition"),
    }
    for name, table in sheets.items():
        table.to_csv(f"mimic/mimic-cxr-2.0.0-{name}.csv.gz", index=False)
    labels = ["Pleural Effusion", "no Pleural Effusion", "Pleural Effusion"]
    return [(labels[n % 5], str(10_000_032 + n // 2)) for n in range(10) if n % 5 < 3]


def rsna():
    ids, rows = [f"0004cfab-14fd-4e49-80ba-{n:012x}" for n in range(6)], []
    for n, id_ in enumerate(ids):
        scan(f"rsna/stage_2_train_images/{id_}.dcm", n)
        rows += [f"{id_},{x}.0,152.0,213.0,379.0,1" for x in (264, 562)] if n % 2 else [f"{id_},,,,,0"]
    write("rsna/stage_2_train_labels.csv", "patientId,x,y,width,height,Target", *rows)
    return [("Pneumonia" if n % 2 else "no Pneumonia", id_) for n, id_ in enumerate(ids)]


def cohen():
    findings = [
        "Pneumonia/Viral/COVID-19",
        "Pneumonia/Viral/SARS",
        "Pneumonia/Viral/COVID-19",
        "No Finding",
        "todo",
    ] * 2
    rows = []
    for n, (finding, view) in enumerate(
        zip(findings, ["PA", "AP Supine", "AP", "PA", "PA", "L", *["PA"] * 4], strict=True)
    ):
        scan(f"covid-chestxray-dataset/images/{(name := f'Case {n}, day 1.jpeg')}", n)
        rows.append(
            f'{n + 2}a,0,M,65,{finding},Y,{view},X-ray,"January 22, 2020",images,"{name}","Fever.\nCough, too.",'
        )
    write(
        "covid-chestxray-dataset/metadata.csv",
        "patientid,offset,sex,age,finding,RT_PCR_positive,view,modality,date,folder,filename,clinical_notes,",
        *rows,
        "90,,F,,Pneumonia/Viral/COVID-19,Y,Axial,CT,2020,volumes,radiopaedia_org_covid-19-pneumonia-7.nii.gz,,",
    )
    return [("COVID-19" if n % 5 in (0, 2) else "no COVID-19", f"{n + 2}a") for n in (0, 1, 2, 3, 6, 7, 8)]


def ham10000():
    rows = [(f"HAM_{n // 2:07}", f"ISIC_{24306 + n:07}", ["bkl", "nv", "mel"][n // 4]) for n in range(12)]
    for n, (_, name, _) in enumerate(rows):
        for folder in ("HAM10000_images_part", "ham10000_images_part"):
            scan(f"ham/{folder}_{n % 2 + 1}/{name}.jpg", n)
    lines = (f"{','.join(row)},histo,80.0,male,scalp" for row in rows)
    write("ham/HAM10000_metadata.csv", "lesion_id,image_id,dx,dx_type,age,sex,localization", *lines)
    return [(dx, lesion) for lesion, _, dx in rows]


LAYOUTS = {
    "ChestX-ray14": (chestxray14, 0),
    "CheXpert": (chexpert, 6),
    "MIMIC-CXR-JPG": (mimic, 4),
    "RSNA pneumonia": (rsna, 0),
    "Cohen's collection": (cohen, 2),
    "HAM10000": (ham10000, 0),
}


@pytest.mark.parametrize("name", sorted({*COMMANDS, *LAYOUTS}))
def test_the_manuals_command_trains_on_the_right_labels(name, ssdl, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    layout, n_unlabelled = LAYOUTS[name]
    expected = layout()
    recipe = tiny | {"backbone": "test_resnet", "size": 32, "filter": "none"}  # timm's smallest: the sheet is on trial
    settings = [word for key, value in recipe.items() for word in ("--set", f"{key}={value}")]
    done = ssdl(*shlex.split(COMMANDS[name]), *settings)
    assert done.status == 0, done.err
    used = pd.read_csv("run/used-images.csv", dtype=str)
    assert list(used.dropna(subset="label")[["label", "patient"]].itertuples(index=False, name=None)) == expected
    assert used["label"].isna().sum() == n_unlabelled
