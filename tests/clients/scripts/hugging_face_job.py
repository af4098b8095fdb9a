"""Hugging Face's `Trainer`, which saves two steps in files of its own: `hugging_face_job.py DIRECTORY`."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

if __name__ == "__main__":
    model = GPT2LMHeadModel(GPT2Config(vocab_size=16, n_positions=8, n_embd=8, n_layer=1, n_head=1))
    options = TrainingArguments(sys.argv[1], max_steps=2, save_steps=1, use_cpu=True, report_to="none")
    tokens = torch.arange(8)
    Trainer(model, options, train_dataset=[{"input_ids": tokens, "labels": tokens}] * 16).train()
