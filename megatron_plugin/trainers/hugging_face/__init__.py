"""Hugging Face's Trainer, and so TRL."""
