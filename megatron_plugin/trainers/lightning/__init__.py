"""The adapter for Lightning's `Trainer`, on which the one for NeMo builds."""

# The switch sets this attribute of a trainer's checkpoint connector.
WANTS_LATEST = "_fast_ckpt_wants_latest"
