"""Trains until it is preempted, and saves a checkpoint. Its next attempt resumes and finishes.

The argument is the device, `cuda` or `cpu`. Each line that it prints is a JSON object.
"""

import json
import os
import signal
import sys
import threading
from pathlib import Path

import torch
from torch import nn

STEPS_BEFORE_IT_REPORTS = 20
STEPS_AFTER_RESUMING = 300

device = torch.device(sys.argv[1])
checkpoint = Path(os.environ["REMUDA_CHECKPOINT"], "state.pt")
preempted = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: preempted.set())

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 1)).to(device)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
inputs = torch.rand(256, 4).to(device)
targets = inputs.sum(1, keepdim=True).sin()


def loss() -> torch.Tensor:
    return nn.functional.mse_loss(model(inputs), targets)


def train_one_step() -> None:
    optimizer.zero_grad()
    torch.autograd.backward(loss())
    optimizer.step()


def report(event: str, step: int) -> None:
    weights = sum(part.double().abs().sum().item() for part in model.parameters())
    facts = {"event": event, "step": step, "loss": loss().item(), "weights": weights}
    print(json.dumps(facts), flush=True)


def train_until_preempted() -> None:
    step = 0
    report("started", step)
    while not preempted.wait(0.01):
        train_one_step()
        step += 1
        if step == STEPS_BEFORE_IT_REPORTS:
            report("training", step)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    torch.save(state, checkpoint)
    report("saved", step)


def resume_and_finish() -> None:
    state = torch.load(checkpoint, map_location=device, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    report("resumed", state["step"])
    for _ in range(STEPS_AFTER_RESUMING):
        train_one_step()
    report("finished", state["step"] + STEPS_AFTER_RESUMING)


if checkpoint.exists():
    resume_and_finish()
else:
    train_until_preempted()
