"""The `--fast-ckpt` flag for megatron.training."""

import sys

from . import flags


def install() -> None:
    """Add the `--fast-ckpt` flags to Megatron's own.

    Saving and loading change only if `--fast-ckpt` is on the command line or `FAST_CKPT=1` is set.
    """
    config = flags.requested_config(sys.argv[1:])  # a bad setting fails before the slow imports
    from .hooks import hooks

    hooks.install(config)


def check_attached() -> None:
    """Raise if the plugin was asked for, but the script never came through Megatron's training code."""
    from .hooks import hooks

    hooks.check_attached()
