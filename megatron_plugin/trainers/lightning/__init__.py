"""The adapter for Lightning's `Trainer`, on which the one for NeMo builds."""
