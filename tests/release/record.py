"""Records what a release promises, in a new folder that `test_compatibility.py` then checks for ever.

Run it with that release installed, and name the folder after it:

    python tests/release/record.py tests/release/RELEASE
"""

import json
import sys
from pathlib import Path

from messages import encoded_samples
from surface import describe

import forkwright as fw


@fw.program
def remaining_fields(s, question: str):
    """Uses the fields that `tests/programs/compiled_version_1.json`, which has every tag, leaves out."""
    s += fw.user(question)
    s += fw.gen("answer", schema={"type": "string"}, on_budget="close", reasoning_tokens=0, max_tokens=8)
    s += fw.select("sure", ["yes", "no"], terminator=".")
    return [s["answer"], s["sure"], True, 1]


def write(path, sections):
    """JSON with one line for each message, or for each name's facts."""

    def lines(items):
        separator = ",\n  " if any(not isinstance(item, str) for item in items) else ", "
        return separator.join(json.dumps(item, ensure_ascii=False) for item in items)

    body = ",\n".join(f"{json.dumps(name)}: [{lines(items)}]" for name, items in sections.items())
    path.write_text(f"{{\n{body}\n}}\n", encoding="utf-8")


if __name__ == "__main__":
    files = {
        "surface.json": describe(),
        "messages.json": encoded_samples(),
        "compiled.json": {"programs": [remaining_fields.compile()]},
    }
    folder = Path(sys.argv[1])
    folder.mkdir()  # Fails if it exists: a release's files are never rewritten.
    for name, sections in files.items():
        write(folder / name, sections)
