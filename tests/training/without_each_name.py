"""Turns the plugin on in a Megatron that lacks one name, for each name in turn, and notes what came of it.

Each case runs in a fork of this process. None trains.
"""

import json
import logging
import os
import sys
import traceback

import megatron_plugin.local.tier
import megatron_plugin.mcore.timed
from megatron_plugin import FastCkptError, switch

NAMES = {
    "arguments": "add_megatron_arguments parse_args",
    "global_vars": "_GLOBAL_ARGS get_tensorboard_writer",
    "training": "train save_checkpoint_and_time checkpoint_and_decide_exit get_wandb_writer",
    "one_logger_utils": "on_save_checkpoint_end",
    "async_utils": """
        _async_calls_queue schedule_async_save maybe_finalize_async_save
        init_persistent_async_worker reset_persistent_async_worker
    """,
    "checkpointing": """
        save_checkpoint dist_checkpointing schedule_async_save torch shutil get_checkpoint_name
        ensure_directory_exists cleanup_old_non_persistent_checkpoint load_checkpoint checkpoint_exists
        _load_base_checkpoint _load_global_dist_base_checkpoint read_metadata _get_non_persistent_iteration
    """,
}
CASES = [(module, name) for module, names in NAMES.items() for name in names.split()]


def turn_on(module: str, name: str, arguments: list[str]) -> dict[str, object]:
    modules = {key: sys.modules[f"megatron.training.{key}"] for key in NAMES}
    delattr(modules[module], name)
    before = {key: dict(vars(value)) for key, value in modules.items()}
    warnings, error = [], None
    logging.getLogger(megatron_plugin.__name__).addFilter(lambda line: warnings.append(line.getMessage()))
    sys.argv[1:], os.environ["FAST_CKPT"] = arguments, "1"
    try:
        switch.from_variable()
    except FastCkptError as failure:
        error = str(failure)
    patched = [n for key, names in before.items() for n in names if vars(modules[key])[n] is not names[n]]
    return {"name": name, "asked": bool(arguments), "warnings": warnings, "error": error, "patched": patched}


if __name__ == "__main__":
    for case in CASES:
        for arguments in ([], ["--fast-ckpt"]):
            if (pid := os.fork()) == 0:
                try:
                    print("outcome:", json.dumps(turn_on(*case, arguments)), flush=True)
                except Exception:
                    traceback.print_exc()
                os._exit(0)
            os.waitpid(pid, 0)
