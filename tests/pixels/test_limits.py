"""Small files that claim to be huge are refused by name, in a process that may not grow."""

import io
import json
import struct
import sys
import zipfile
import zlib

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from pydicom import uid
from pydicom.encaps import encapsulate
from test_images import GREY, dicom, saved

from ssdl_fastai.core.reading import MAX_IMAGE_BYTES, MAX_TABLE_BYTES
from ssdl_fastai.data.folders import find_images

UNDER_A_CAP = """
import json, resource, sys
from pathlib import Path
import openpyxl, ssdl_fastai.pixels.dicom
from ssdl_fastai.pixels.images import read_image, tagged_patient
from ssdl_fastai.core.messages import InputError
from ssdl_fastai.data.spreadsheets import read_rows

in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**27, in_use + 2**27))
outcomes = {}
for file in Path(sys.argv[1]).iterdir():
    try:
        tagged_patient(file)
        read_rows(file, ["file"]) if file.suffix in (".csv", ".xlsx") else read_image(file)
        outcomes[file.name] = "read"
    except InputError as error:
        outcomes[file.name] = str(error)
print(json.dumps(outcomes))
"""
MEGABYTE = bytes(2**20)


def encoded(format):
    Image.fromarray(GREY).save(buffer := io.BytesIO(), format, no_jp2=True)
    return bytearray(buffer.getvalue())


def claiming(format, side):
    data = encoded(format)
    if format == "PNG":
        struct.pack_into(">II", data, 16, side, side)
        struct.pack_into(">I", data, 29, zlib.crc32(data[12:29]))
    elif format == "JPEG":
        struct.pack_into(">HH", data, data.index(b"\xff\xc0") + 5, side, side)
    elif format == "JPEG2000":
        struct.pack_into(">II", data, 8, side, side)
    else:
        for place in (18, 30):  # the values of the first two tags
            struct.pack_into("<I", data, place, side)
    return bytes(data)


def write_deflated(path):
    saved(dicom(GREY, syntax=uid.DeflatedExplicitVRLittleEndian))(path)
    data, deflater = path.read_bytes(), zlib.compressobj(wbits=-15)
    piece = deflater.compress(MEGABYTE) + deflater.flush(zlib.Z_FULL_FLUSH)
    path.write_bytes(data[: 144 + int.from_bytes(data[140:144], "little")] + piece * 4000 + deflater.flush())


def write_workbooks(folder):
    pd.DataFrame({"file": ["a.png"]}).to_excel(plain := io.BytesIO(), index=False)
    for name in ("bomb.xlsx", "sparse.xlsx"):
        with (
            zipfile.ZipFile(plain) as source,
            zipfile.ZipFile(folder / name, "w", zipfile.ZIP_DEFLATED, True, 1) as book,
        ):
            for member in source.namelist():
                with book.open(member, "w") as file:
                    content = source.read(member)
                    if name == "sparse.xlsx":
                        content = content.replace(b"A1:A2", b"A1:XFD1048576").replace(b'"A2"', b'"XFD90000"')
                        content = content.replace(b'<row r="2"', b'<row r="90000"')
                    file.write(content)
                    if name == "bomb.xlsx" and member.endswith("sheet1.xml"):
                        file.writelines([MEGABYTE] * (1 + MAX_TABLE_BYTES // 2**20))


@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_bombs_are_refused_under_a_cap_on_memory(tmp_path, python):
    for format in ("PNG", "JPEG", "TIFF"):
        for side in (9_000, 60_000):
            (tmp_path / f"{side}.{format}").write_bytes(claiming(format, side))
    for format, syntax in (("JPEG", uid.JPEGBaseline8Bit), ("JPEG2000", uid.JPEG2000)):
        dataset = dicom(GREY, PixelData=encapsulate([claiming(format, 12_000)]))
        dataset.file_meta.TransferSyntaxUID = syntax
        saved(dataset)(tmp_path / f"{format}.dcm")
    saved(dicom(GREY, Rows=60_000, Columns=60_000))(tmp_path / "wide.dcm")
    saved(dicom(GREY, Rows=8_000, Columns=8_000, BitsAllocated=64))(tmp_path / "deep.dcm")
    write_deflated(tmp_path / "deflated.dcm")
    write_workbooks(tmp_path)
    for name in ("long.png", "long.dcm", "long.csv"):
        with open(tmp_path / name, "wb") as file:
            file.truncate(MAX_IMAGE_BYTES + 1)
    saved(dicom(GREY, syntax=uid.DeflatedExplicitVRLittleEndian))(tmp_path / "honest.dcm")

    outcomes = json.loads(python(UNDER_A_CAP, tmp_path))
    assert outcomes.pop("honest.dcm") == outcomes.pop("sparse.xlsx") == "read"
    assert len(outcomes) == 15
    assert {name: said for name, said in outcomes.items() if not (name in said and "past the limit" in said)} == {}


def test_a_bomb_with_no_extension_is_found_rather_than_lost(tmp_path):
    (tmp_path / "IM1").write_bytes(claiming("PNG", 60_000))
    assert find_images(tmp_path) == [tmp_path / "IM1"]


def test_listing_and_reading_pictures_imports_neither_pydicom_nor_torch(tmp_path, python):
    Image.fromarray(np.zeros((8, 8), np.uint8)).save(tmp_path / "a.png")
    code = "import sys; from ssdl_fastai.pixels.images import *; from ssdl_fastai.data.folders import *; "
    code += "import ssdl_fastai.data.tables; file = find_images(sys.argv[1])[0]; "
    code += "read_image(file); tagged_patient(file); print(*sys.modules)"
    assert not {"pydicom", "torch"} & set(python(code, tmp_path).split())
