"""The `classlab` command. Each subcommand is a module with `main(arguments)`, imported only when called."""

import atexit
import gc
import importlib
import io
import os
import sys
from typing import NoReturn

from classlab.cells import for_terminal
from classlab.errors import ClasslabError, did_you_mean, explain
from classlab.memory import reuse_freed_memory
from classlab.terminal import error_console

COMMANDS = {
    "train": "train a model, run a sweep with -m, or continue a run with resume=RUN_DIR",
    "inspect": "show the data, model and rates that train would use",
    "evaluate": "score a saved model on labelled images",
    "predict": "label new images",
    "export": "write a model as one ONNX file",
    "compare": "rank runs and sweeps in a table",
    "report": "build a run's report again",
    "milestones": "run recipes and check them against their marks",
}


def main(arguments: list[str] | None = None) -> NoReturn:
    command, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    if command in ("-h", "--help"):
        listing = "".join(f"  {name:<12}{purpose}\n" for name, purpose in COMMANDS.items())
        print(f"Usage: classlab COMMAND [ARGUMENTS]\n\n{listing}\nEach command has its own --help.")
        sys.exit(0)
    _spare_the_collector()
    reuse_freed_memory()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # class names, in a locale that lacks their letters
    try:
        if command not in COMMANDS:
            raise ClasslabError(f"There is no command {command}. {did_you_mean(command, COMMANDS)}")
        importlib.import_module(f"classlab.cli.{command}").main(rest)
    except KeyboardInterrupt as interruption:
        sys.exit(128 + getattr(interruption, "number", 2))
    except BrokenPipeError:  # piped into `head`
        os._exit(141)
    except Exception as error:
        if os.environ.get("CLASSLAB_TRACEBACK"):
            raise
        error_console.print(for_terminal(f"Error: {explain(error)}"), style="red")
        sys.exit(1)
    sys.exit(0)


def _spare_the_collector() -> None:
    """Importing torch makes a million lasting objects. It would walk them over and over, and free them at exit."""

    def leave_them() -> None:
        gc.freeze()
        if "triton" in sys.modules:  # its C++ bindings would list their objects as leaks; Python's messages still show
            sys.stderr = sys.__stderr__ = os.fdopen(os.dup(2), "w", buffering=1)  # type: ignore[misc]
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)

    gc.set_threshold(100_000)
    atexit.register(leave_them)  # first, so that it runs after the libraries' own handlers
