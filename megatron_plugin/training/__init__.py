"""The `--fast-ckpt` flag for megatron.training."""

import sys

from . import flags


def install() -> None:
    """Add the `--fast-ckpt` flags to Megatron's own. Call it before Megatron parses its arguments.

    It takes no arguments, and reads `sys.argv`. Saving and loading change only if `--fast-ckpt` is on the
    command line or `FAST_CKPT=1` is set.

    Example:
        import megatron_plugin.training

        megatron_plugin.training.install()
    """
    config = flags.requested_config(sys.argv[1:])  # a bad setting fails before the slow imports
    from .hooks import hooks

    hooks.install(config)


def check_attached() -> None:
    """Raise if the plugin was asked for, but the script never ran Megatron's training code.

    It takes no arguments. Call it once the script has ended, as `python -m megatron_plugin` does.

    Example:
        install()
        runpy.run_path("pretrain_gpt.py", run_name="__main__")
        check_attached()
    """
    from .hooks import hooks

    hooks.check_attached()
