"""A DeepSpeed job that resumes if it can: `torchrun ... -m examples.trainers.with_deepspeed RUN STEPS`."""

import sys

import torch

from examples.trainers.deepspeed_on_cpu import config_for, deepspeed

run, steps = sys.argv[1], int(sys.argv[2])
deepspeed.init_distributed("gloo")
model = torch.nn.Linear(16, 4)
engine = deepspeed.initialize(
    model=model, optimizer=torch.optim.Adam(model.parameters()), config=config_for(2)
)[0]
engine.load_checkpoint(run)
while engine.global_steps < steps:
    engine.backward(engine(torch.randn(2, 16)).square().mean())
    engine.step()
    if engine.global_steps % 10 == 0:
        engine.save_checkpoint(run)
