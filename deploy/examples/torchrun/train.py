"""Trains a small network on every process that torchrun starts, and can be stopped at any step."""

import argparse
import copy
import hashlib
import json
import os
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

SAVE_EVERY = 10

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=2000)
parser.add_argument("--pause", type=float, default=0, help="seconds to sleep at each step")
options = parser.parse_args()

has_gpu = torch.cuda.is_available()
device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if has_gpu else "cpu")
if has_gpu:
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if has_gpu else "gloo")
rank, world = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
untrained = copy.deepcopy(model)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
checkpoint, first = Path(os.environ["REMUDA_CHECKPOINT"], "state.pt"), 0
if checkpoint.exists():
    state = torch.load(checkpoint, map_location=device, weights_only=True)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    first = state["step"]
print(f"rank {rank} of {world} starts at step {first}")


def loss_on(network: nn.Module, seed: int) -> torch.Tensor:
    inputs = torch.rand(64, 4, generator=torch.Generator().manual_seed(seed)).to(device)
    return nn.functional.mse_loss(network(inputs), inputs.sum(1, keepdim=True).sin())


def save(step: int) -> None:
    # A stop may come at any moment, so the file is replaced only when the new one is whole.
    draft = checkpoint.with_suffix(".new")
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
    torch.save(state, draft)
    draft.replace(checkpoint)


parallel = nn.parallel.DistributedDataParallel(model)
for step in range(first + 1, options.steps + 1):
    loss = loss_on(parallel, step * world + rank)
    optimizer.zero_grad()
    torch.autograd.backward(loss)
    optimizer.step()
    if rank == 0 and step % SAVE_EVERY == 0:
        save(step)
        print(f"step {step}: loss {loss.item():.5f}")
    time.sleep(options.pause)

if rank == 0:
    torch.save(model.state_dict(), "model.pt")
    weights = hashlib.sha256(str([part.tolist() for part in model.parameters()]).encode())
    losses = {"untrained_loss": loss_on(untrained, 0).item(), "loss": loss_on(model, 0).item()}
    result = {"resumed_at": first, "weights": weights.hexdigest(), **losses}
    Path("result.json").write_text(json.dumps(result))
dist.destroy_process_group()
