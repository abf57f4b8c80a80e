"""Finding programs and types in a user's file."""

import logging
import os
import sys
import traceback
from hashlib import sha256
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar

from forkwright.programs.interface import ProgramInterface
from forkwright.programs.program import Program
from forkwright.protocol.errors import InputError

T = TypeVar("T")

logger = logging.getLogger("forkwright")


def load_programs(path: str | Path) -> dict[str, Program[..., Any]]:
    """Run a file, and return its programs by name, except those whose names begin with `_`."""
    found = vars(_import_file(Path(path))).items()
    programs = {name: value for name, value in found if isinstance(value, Program) and name[0] != "_"}
    if not programs:
        raise InputError(f"{path} has no programs: mark a function with @fw.program")
    return programs


def load_program(target: str) -> Program[..., Any]:
    """The program that `FILE.py:NAME` names. A file with only one program needs no name."""
    path, name = _split(target)
    programs = load_programs(path)
    return _named(path, name, programs, list(programs), "program", missing="no program")


def load_type(target: str) -> Any:
    """The class, or other type, that `FILE.py:NAME` names. A file with only one class needs no name."""
    path, name = _split(target)
    module = _import_file(Path(path))
    found = vars(module)
    classes = [
        key for key, each in found.items() if isinstance(each, type) and each.__module__ == module.__name__
    ]
    return _named(path, name, found, classes, "class", missing="nothing")


def source_files(target: str) -> list[Path]:
    """A loaded target's file, and then the modules and packages beside it that have been imported."""
    path = Path(_split(target)[0])
    folder, files = path.resolve().parent, set()
    for name, module in list(sys.modules.items()):
        root, file = folder / name.partition(".")[0], getattr(module, "__dict__", {}).get("__file__")
        is_beside = isinstance(file, str) and file.startswith((f"{root}.py", f"{root}{os.sep}"))
        if is_beside and root.name != "forkwright":
            files.add(Path(str(file)))
    return [path, *sorted(files)]


def load_interfaces(path: str | Path) -> dict[str, ProgramInterface[Any]]:
    """Load the programs that can be called with JSON arguments. The rest are skipped with a warning."""
    interfaces = {}
    for name, program in load_programs(path).items():
        try:
            interfaces[name] = ProgramInterface(program)
        except InputError as error:
            logger.warning("Not serving %s: %s", name, str(error).splitlines()[0])
    return interfaces


def _split(target: str) -> tuple[str, str]:
    path, colon, name = target.rpartition(":")
    return (path, name) if colon and name.isidentifier() else (target.removesuffix(":"), "")


def _named(path: str, name: str, found: dict[str, T], usual: list[str], kind: str, missing: str) -> T:
    """`usual` are the names of that `kind`: an error lists them, and an only one is the default."""
    if not name and len(usual) == 1:
        (name,) = usual
    if name not in found:
        problem = f"{path} has {missing} named {name!r}" if name else f"Name a {kind}, as in {path}:NAME"
        raise InputError(f"{problem}; it has {', '.join(usual) or f'no {kind}'}")
    return found[name]


def _import_file(path: Path) -> ModuleType:
    try:
        source = path.read_bytes()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}") from None
    absolute_path = path.resolve()
    # The file's own name could shadow a module that is already imported.
    module = ModuleType(f"_programs_{sha256(bytes(absolute_path)).hexdigest()[:12]}")
    module.__file__ = str(absolute_path)
    if str(absolute_path.parent) not in sys.path:
        sys.path.insert(0, str(absolute_path.parent))
    # pydantic and dataclasses resolve postponed annotations through `sys.modules`.
    sys.modules[module.__name__] = module
    try:
        exec(compile(source, absolute_path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        del sys.modules[module.__name__]
        raise InputError(_describe_error(error, path)) from error
    return module


def _describe_error(error: BaseException, path: Path) -> str:
    if isinstance(error, SyntaxError) and error.filename:
        place = path if Path(error.filename) == path.resolve() else error.filename
        return f"{place}, line {error.lineno}: {type(error).__name__}: {error.msg}"
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename) == path.resolve()]
    line = f", line {lines[-1]}" if lines else ""
    return f"{path}{line}: {type(error).__name__}: {' '.join(str(error).split())}"
