"""Which model configs are accepted, by which path, and why the rest are refused. No weights are needed.

The file has one JSON object on each line, with a model's `name` and its `config`. It may be gzipped.
"""

import argparse
import gzip
import json
import tempfile
from collections import Counter
from pathlib import Path

from forkwright.protocol.errors import ModelError
from forkwright.runtime.models import Checkpoint
from forkwright.runtime.models.general.model import GeneralModel


def verdict(config: dict) -> tuple[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        try:
            model = Checkpoint.open(folder).model
        except ModelError as error:
            return "refused", str(error).partition(f"{folder!r}: ")[2]
    if not isinstance(model, GeneralModel):
        return "tuned", ""
    return "general", f"up to {model.max_context:,} tokens" if model.context_limit else ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", type=Path)
    path, counts = parser.parse_args().configs, Counter()
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as lines:
        for row in map(json.loads, lines):
            outcome, remark = verdict(row["config"])
            counts[outcome] += 1
            print(f"{outcome:8}{row['name']:56}{remark}", flush=True)
    print(f"Accepted {counts['tuned'] + counts['general']} of {counts.total()}: {dict(counts)}")


if __name__ == "__main__":
    main()
