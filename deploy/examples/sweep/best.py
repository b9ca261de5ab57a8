"""Reads the outputs of a sweep, which has a directory for each index."""

import json
from pathlib import Path

results = [json.loads(path.read_text()) for path in Path("trials").glob("*/result.json")]
print(f"the best of {len(results)} trials:", min(results, key=lambda result: result["loss"]))
