"""A Trainer job that resumes if it can: `python -m examples.trainers.with_hugging_face RUN STEPS`."""

import os
import sys

from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

from examples.trainers.models import tiny_llama, tokens

run, steps = sys.argv[1], int(sys.argv[2])
arguments = TrainingArguments(run, max_steps=steps, save_steps=10, save_total_limit=2, use_cpu=True)
rows = [{"input_ids": row, "labels": row} for row in tokens(0, rows=400)]
latest = get_last_checkpoint(run) if os.path.isdir(run) else None
Trainer(tiny_llama(), arguments, train_dataset=rows).train(resume_from_checkpoint=latest)
