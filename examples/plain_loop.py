"""A plain PyTorch loop that saves and resumes: python examples/plain_loop.py DIRECTORY STEPS"""

import sys

import torch

from megatron_plugin import Run

directory, steps = sys.argv[1], int(sys.argv[2])
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.GELU(), torch.nn.Linear(64, 32))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def train(number: int) -> None:
    batch = torch.randn(16, 32, generator=torch.Generator().manual_seed(number))
    loss = torch.nn.functional.mse_loss(model(batch), batch)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    print(f"step {number}: loss {loss.item():.8f}")


state = {"model": model, "optimizer": optimizer}
with Run(directory, keep=2) as run:
    start = run.resume(lambda checkpoint: checkpoint.load(state))
    for number in range(start + 1, steps + 1):
        train(number)
        is_shared = number % 20 == 0
        if is_shared or run.local_save_due(number):
            with run.step(number, local=not is_shared, asynchronous=True) as step:
                step.save(state)
