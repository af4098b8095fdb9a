"""The launcher: `torchrun ... -m megatron_plugin SCRIPT ARGUMENTS --fast-ckpt`."""

import os
import runpy
import sys

from .errors import FastCkptError
from .training import check_attached, install

_USAGE = "usage: torchrun [options] -m megatron_plugin (SCRIPT | -m MODULE) [ARGUMENTS] --fast-ckpt"


def main() -> None:
    as_module = sys.argv[1:2] == ["-m"]
    sys.argv = sys.argv[1 + as_module :]
    if sys.argv[:1] in (["-h"], ["--help"]):
        print(f"{_USAGE}\nPut --help after the script to see the --fast-ckpt flags among Megatron's own.")
        return
    if not sys.argv or not (as_module or os.path.exists(sys.argv[0])):
        sys.exit(f"fast-ckpt: there is no script {sys.argv[0]}\n{_USAGE}" if sys.argv else _USAGE)
    if not as_module:
        # As `python SCRIPT` does. The script's own Megatron checkout must be the one that we attach to.
        sys.path.insert(0, os.path.dirname(os.path.realpath(sys.argv[0])))
    try:
        install()
    except FastCkptError as error:
        sys.exit(f"fast-ckpt: {error}")
    try:
        if as_module:
            runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as ending:
        if not ending.code:
            check_attached()
        raise
    check_attached()


if __name__ == "__main__":
    main()
