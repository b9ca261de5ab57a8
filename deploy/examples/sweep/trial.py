"""One trial of a sweep. The array's index picks its learning rate."""

import json
import os
from pathlib import Path

RATES = [0.001, 0.003, 0.01, 0.03, 0.1, 1.1]


def loss_after_training(rate: float) -> float:
    weight = 0.0
    for _ in range(50):
        weight -= rate * 2 * (weight - 3)
    return (weight - 3) ** 2


rate = RATES[int(os.environ["REMUDA_TASK_INDEX"])]
Path("result.json").write_text(json.dumps({"rate": rate, "loss": loss_after_training(rate)}))
