"""Time ssdl_fastai and its peers in one run, and write results/speed.csv.

    python nbs/benchmarks/speed.py [JOB...]

SSDL_SHARED names the folder that holds cxr/, wide/ and peers/. The job `steps` needs semilearn 0.3.2 on the
PYTHONPATH, as peers/README.md describes. Use an idle machine.

`ours` and `peer` are seconds, unless the job says otherwise. `ratio` is peer / ours, and should reach `target`.
A run of some jobs replaces their rows from the same hardware, and keeps the others.
"""

import argparse
import os
import platform
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import pandas as pd
import speed_commands
import speed_images
import speed_steps
import torch
from speed_tools import Bench, Row

from ssdl_fastai.core.hardware import choose_device, uses_bfloat16
from ssdl_fastai.core.messages import notify, quiet
from ssdl_fastai.core.text_tables import write_csv

RESULTS = Path(__file__).parent / "results" / "speed.csv"
JOBS = {
    "script": speed_commands.script,
    "dicom": speed_commands.commands,
    "steps": speed_steps.steps,
    "loading": speed_images.loading,
    "embedding": speed_images.embedding,
    "gradcam": speed_images.gradcam,
    "help": speed_commands.start_up,
}


def hardware(device: str) -> str:
    "The card; or the processor, its threads and its precision."
    if device == "cuda":
        return torch.cuda.get_device_name()
    info = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", info.read_text()) if info.exists() else []
    precision = "bfloat16" if uses_bfloat16(choose_device("cpu")) else "no bfloat16"
    return f"{names[0] if names else platform.processor()}, {torch.get_num_threads()} threads, {precision}"


def as_table(job: str, rows: list[Row], device: str) -> pd.DataFrame:
    table = pd.DataFrame(rows)
    table = table.assign(job=f"{job}: " + table["job"], ratio=table["peer"] / table["ours"])
    return table[["job", "ours", "peer", "ratio", "target"]].assign(hardware=hardware(device))


def merge(new: pd.DataFrame, path: Path) -> None:
    "Put the rows of the jobs in `new` in place of their earlier ones from the same hardware."

    def jobs(table: pd.DataFrame) -> pd.Series:
        return table["job"].str.partition(":")[0]

    if path.exists():
        old = pd.read_csv(path)
        is_replaced = jobs(old).isin(jobs(new)) & old["hardware"].isin(new["hardware"])
        new = pd.concat([old[~is_replaced], new], ignore_index=True)
    write_csv(pd.concat([new[jobs(new) == job] for job in JOBS]), path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"{', '.join(JOBS)}; all by default")
    parser.add_argument("--quick", action="store_true", help="only see that it runs: tiny inputs, and nothing saved")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu", help="cuda suits `steps` and `embedding`")
    options = parser.parse_args()
    if options.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the commands and USB would take a card
    if unknown := set(options.jobs) - set(JOBS):
        parser.error(f"unknown job {', '.join(unknown)}; choose from {', '.join(JOBS)}")
    if not os.environ.get("SSDL_SHARED"):
        parser.error("set SSDL_SHARED to the folder that holds cxr/ and peers/")
    for job in options.jobs or JOBS:
        notify(f"Timing {job}")
        with TemporaryDirectory() as folder, quiet():
            bench = Bench(Path(os.environ["SSDL_SHARED"]), Path(folder), options.quick, options.device)
            bench.empty_cache()
            table = as_table(job, list(JOBS[job](bench)), options.device)
        print(table.drop(columns="hardware").round(3).to_string(index=False), flush=True)
        if not options.quick:
            merge(table, RESULTS)


if __name__ == "__main__":
    main()
