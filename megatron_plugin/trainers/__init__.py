"""The adapters of trainers other than Megatron-LM, NeMo and Bridge."""
