"""Fine-tune MixMatch steps, beside USB's and beside a bare PyTorch loop."""

from collections.abc import Iterator
from functools import partial

import speed_clock
import timm
import torch
import torch.nn.functional as F
from speed_tools import Bench, Row

from ssdl_fastai.core.hardware import reusing_memory, uses_bfloat16
from ssdl_fastai.workflow.fitting import fit
from ssdl_fastai.workflow.recipes import get_recipe

BATCH = 8  # labelled images a step, and as many unlabelled ones in two views
NETWORKS = [("resnet18.tv_in1k", 128, 24), ("densenet121.tv_in1k", 220, 7)]  # name, size and steps


def bare_loop(name: str, size: int, steps: int, bfloat16: bool, device: str) -> None:
    "MixMatch's passes over tensors in memory, with our precision, layout, optimiser and allocator."
    model = timm.create_model(name, pretrained=True, num_classes=2).to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    images = torch.randn(3 * BATCH, 3, size, size, device=device).contiguous(memory_format=torch.channels_last)
    known = F.one_hot(torch.arange(BATCH, device=device) % 2).float()
    with reusing_memory():
        for _ in range(steps):
            with torch.no_grad(), torch.autocast(device, torch.bfloat16, enabled=bfloat16):
                guesses = model(images[BATCH:]).float().softmax(1).view(2, BATCH, -1).mean(0)
            guesses = F.normalize(guesses**2, p=1)
            targets, partners = torch.cat([known, guesses, guesses]), torch.randperm(3 * BATCH)
            with torch.autocast(device, torch.bfloat16, enabled=bfloat16):
                logits = model(images.lerp(images[partners], 0.25)).float()
            targets = targets.lerp(targets[partners], 0.25)
            labelled = F.cross_entropy(logits[:BATCH], targets[:BATCH])
            (labelled + F.mse_loss(logits[BATCH:].softmax(1), targets[BATCH:])).backward()
            optimizer.step()
            optimizer.zero_grad()


def steps(bench: Bench) -> Iterator[Row]:
    labelled, pool, _ = bench.split()
    precisions = {"bfloat16": 3} if uses_bfloat16(torch.device(bench.device)) else {}
    for name, size, count in [(NETWORKS[0][0], 32, 3)] if bench.quick else NETWORKS:
        count *= 4 if bench.device == "cuda" else 1
        options = ["--model", name, "--size", size, "--batch", BATCH, "--steps", count]
        usb = bench.usb("mixmatch", *options)["step_seconds"]
        recipe = get_recipe("finetune", backbone=name, size=size, batch_size=BATCH, filter="none", device=bench.device)
        for precision, target in (precisions | {"float32": 2}).items():
            timed = partial(get_recipe, recipe, precision=precision, epochs=1, steps_per_epoch=count)
            train = partial(fit, labelled, pool["file"].tolist(), tells_unfamiliar=False)
            ours, guarded = (speed_clock.step_seconds(partial(train, timed(guard=guard))) for guard in (False, True))
            bare = speed_clock.step_seconds(
                partial(bare_loop, name, size, count, precision == "bfloat16", bench.device)
            )
            job = f"{name.partition('.')[0]} at {size} px in {precision}"
            yield Row(f"{job}, beside USB", ours, usb, target)
            yield Row(f"{job} and guarded, beside USB", guarded, usb, target)
            yield Row(f"{job}, beside a bare loop", ours, bare, 1 / 1.1)
