"""What a job runs, checked and turned into a `Command`. Files are read here, with the caller's rights."""

import codecs
import os
import re
import resource
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

from msgspec.structs import replace

from moorage.host.api.jobs import ITEM_MARK, MAX_TASKS, Command, Request, Script
from moorage.model.errors import MoorageError, quoted

Word = str | os.PathLike[str]

MAX_FILE_BYTES = 8 * 2**20
DIRECTIVE_SEARCH_BYTES = 2**16
STANDARD_INPUT = "-"

# The limit on locked memory is left out: the service raises it for RDMA, and a login's is too small for that.
_LIMITS = [f"RLIMIT_{name}" for name in ("AS", "CORE", "CPU", "DATA", "FSIZE", "NOFILE", "NPROC", "STACK")]
_INTERPRETER = re.compile(r"(?:ba|da|z|k|c|tc|fi)?sh|python[0-9.]*|perl|ruby")
_FLAG_WITHOUT_PROGRAM = re.compile(r"-[eluvx]*[eluvxo]|--login|--norc|--noprofile")
_STANDARD_INPUT_WORDS = ("-", "-s", "/dev/stdin")
_DIRECTIVE = re.compile(rb"^[ \t]*#SBATCH\b.*", re.MULTILINE)


class CommandOptions(TypedDict, total=False):
    folder: Word | None
    env: Mapping[str, str] | None
    """What these two leave open is taken from the caller."""
    script: Word | bytes | None
    """A file to copy and run, `-` for standard input, or the script's own bytes. The command is its arguments."""
    interpreter: Sequence[Word] | None
    """The words that come before the script's path, in place of its `#!` line."""
    ignore_sbatch: bool
    each: Word | Sequence[str] | None
    """A file with a line for each task, `-` for standard input, or a list of the lines."""
    on_end: str | None
    image: str | None


def command_for(words: Sequence[Word], options: CommandOptions, request: Request) -> Command:
    """For this machine, where the program and the directory can be checked."""
    if options.get("image"):
        raise MoorageError("--image is for a Kubernetes cluster; choose one with --context")
    command = _as_given(words, options)
    directory = existing_directory(options.get("folder"))
    environment = dict(os.environ if (env := options.get("env")) is None else env)
    if options.get("folder") is not None:
        environment["PWD"] = str(directory)
    arguments = list(map(os.fsdecode, command.words))
    # An earlier job may be about to build the program.
    if not (request.dependencies() and "/" in arguments[0]) and ITEM_MARK not in arguments[0]:
        _check_program(arguments[0], directory, environment)
    if not (command.script or options.get("ignore_sbatch")):
        _refuse_directives(*_script_named_in(arguments, directory, environment))
    limits = {name: resource.getrlimit(getattr(resource, name)) for name in _LIMITS}
    return replace(command, folder=os.fsencode(directory), environment=_encoded(environment), limits=limits)


def container_command(words: Sequence[Word], options: CommandOptions) -> Command:
    """For a container, which has other files, and gets only the variables that are given."""
    folder = os.fspath(options.get("folder") or "")
    if folder and not folder.startswith("/"):
        raise MoorageError(f"--chdir {folder}: give an absolute path in the container")
    environment, image = _encoded(options.get("env") or {}), options.get("image")
    return replace(_as_given(words, options), folder=os.fsencode(folder), environment=environment, image=image)


def _as_given(words: Sequence[Word], options: CommandOptions) -> Command:
    if isinstance(words, str) or not (words or options.get("script") is not None):
        raise MoorageError("a command is a list of words, such as ['python', 'train.py']")
    arguments, script = [os.fspath(word) for word in words], None
    if (source := options.get("script")) is not None:
        name, text = read_script(source)
        interpreter = [os.fspath(word) for word in options.get("interpreter") or interpreter_of(text)]
        arguments, script = [*interpreter, *arguments], Script(os.fsencode(name), text, len(interpreter))
        if not options.get("ignore_sbatch"):
            _refuse_directives(name, text)
    _check_item_mark(arguments, script, options)
    on_end = os.fsencode(line) if (line := options.get("on_end")) else None
    return Command(list(map(os.fsencode, arguments)), b"", {}, _umask(), script, on_end)


def _encoded(environment: Mapping[str, str]) -> dict[bytes, bytes]:
    return {os.fsencode(name): os.fsencode(value) for name, value in environment.items()}


def items_for(options: CommandOptions) -> list[bytes]:
    """The lines of `each`. They stay bytes, since they are often file names. Blank ones make no task."""
    each = options.get("each")
    if each is None:
        return []
    if options.get("count") or options.get("indices"):
        raise MoorageError("--each makes a task for each line, so it cannot go with --count")
    if not isinstance(each, str | os.PathLike):
        items, where = list(map(os.fsencode, each)), "each"
    elif each == STANDARD_INPUT == options.get("script"):
        raise MoorageError("--each and --script cannot both read standard input")
    else:
        items, where = [line.rstrip() for line in _read_file(each).splitlines() if line.strip()], os.fspath(each)
    if not 0 < len(items) <= MAX_TASKS:
        raise MoorageError(f"{where} has {len(items):,} lines, and a job needs from 1 to {MAX_TASKS:,} tasks")
    return items


def split_at_standard_input(words: Sequence[str]) -> tuple[list[str], list[str]] | None:
    """If the command runs its standard input, as `bash <<EOF` does: the interpreter, and the arguments."""
    start = 0
    if words and Path(words[0]).name == "env":
        start = next((index for index, word in enumerate(words[1:], 1) if "=" not in word), 0)
    if not (words and _INTERPRETER.fullmatch(Path(words[start]).name)):
        return None
    for index, word in enumerate(words[start + 1 :], start + 1):
        if word in _STANDARD_INPUT_WORDS:
            arguments = list(words[index + 1 :])
            return list(words[:index]), arguments[1:] if arguments[:1] == ["--"] else arguments
        is_option_name = words[index - 1].startswith("-") and words[index - 1].endswith("o")
        if not (is_option_name or _FLAG_WITHOUT_PROGRAM.fullmatch(word)):
            return None
    return list(words), []


def existing_directory(folder: Word | None) -> Path:
    try:
        directory = Path(folder or ".").absolute()
    except FileNotFoundError:
        raise MoorageError("the current directory no longer exists") from None
    if not directory.is_dir():
        raise MoorageError(f"{directory}: there is no such directory")
    return directory


def _read_file(source: Word) -> bytes:
    """Without the byte order mark that Windows editors add."""
    name = "standard input" if source == STANDARD_INPUT else os.fspath(source)
    try:
        with open(0 if source == STANDARD_INPUT else source, "rb", closefd=source != STANDARD_INPUT) as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise MoorageError(f"{name}: {error.strerror}") from None
    if len(content) > MAX_FILE_BYTES:
        raise MoorageError(f"{name} has more than {MAX_FILE_BYTES:,} bytes")
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", errors="replace").encode()
    if b"\0" in content:
        raise MoorageError(f"{name} is not a text file")
    return content.removeprefix(codecs.BOM_UTF8)


def read_script(source: Word | bytes) -> tuple[str, bytes]:
    name = "script" if isinstance(source, bytes) or source == STANDARD_INPUT else Path(source).name
    text = source if isinstance(source, bytes) else _read_file(source)
    if not text.strip():
        raise MoorageError("the script is empty, so the job would run nothing")
    # A shell takes the carriage returns of a file from Windows for parts of its words.
    return name, re.sub(rb"\r\n?", b"\n", text) if b"\r" in text.partition(b"\n")[0] else text


def interpreter_of(script: bytes) -> list[str]:
    """As the kernel reads a `#!` line: a program and at most one argument. So the copy need not be executable."""
    first = script.partition(b"\n")[0]
    return (os.fsdecode(first[2:]).strip().split(maxsplit=1) if first.startswith(b"#!") else []) or ["/bin/sh"]


def _check_item_mark(arguments: list[str], script: Script | None, options: CommandOptions) -> None:
    text = "".join(arguments)
    uses_item = ITEM_MARK in text or b"MOORAGE_TASK_ITEM" in os.fsencode(text) + (script.text if script else b"")
    if options.get("each") is not None and not uses_item:
        raise MoorageError(f"--each needs a {ITEM_MARK} in the arguments, or else all its tasks would do the same")


def _check_program(program: str, directory: Path, environment: Mapping[str, str]) -> None:
    if _find_program(program, directory, environment):
        return
    if "/" in program:
        exists = (directory / program).exists()
        raise MoorageError(f"{program}: {'this is not an executable file' if exists else 'there is no such program'}")
    hint = ""
    if " " in program:
        hint = "; to run a line of shell, write sh -c 'LINE'"
    elif (directory / program).is_file():
        hint = f"; did you mean ./{program}?"
    raise MoorageError(f"{program}: there is no such program on PATH{hint}")


def _find_program(program: str, directory: Path, environment: Mapping[str, str]) -> str | None:
    if "/" in program:
        return shutil.which(os.fspath(directory / program))
    return shutil.which(program, path=":".join(str(directory / step) for step in os.get_exec_path(environment)))


def _script_named_in(arguments: list[str], directory: Path, environment: Mapping[str, str]) -> tuple[str, bytes]:
    """The name and the start of the file that the command runs, itself or through an interpreter."""
    name, path = arguments[0], _find_program(arguments[0], directory, environment)
    if _INTERPRETER.fullmatch(Path(name).name):
        name = next((word for word in arguments[1:] if not word.startswith("-")), "")
        path = os.fspath(directory / name)
    with suppress(OSError, ValueError):
        if path and Path(path).is_file():
            # Without O_NONBLOCK, a lease on the file would hold up the submission.
            with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
                return name, file.read(DIRECTIVE_SEARCH_BYTES)
    return name, b""


def _refuse_directives(name: str, text: bytes) -> None:
    if directive := _DIRECTIVE.search(text):
        line, shown = text.count(b"\n", 0, directive.start()) + 1, directive[0].strip().decode(errors="replace")
        raise MoorageError(
            f"{name}, line {line}: {quoted(shown)} would have no effect. Submit the script with the `sbatch` of "
            "`moorage slurm`, or give its requests as options and add --ignore-sbatch"
        )


def _umask() -> int:
    """`os.umask` can only be read by setting it, which would race with the caller's other threads."""
    return int(Path("/proc/self/status").read_bytes().partition(b"\nUmask:")[2].split()[0], 8)
