"""What DeepSpeed's ranks run. It never names the plugin."""

from typing import Any

import torch
import torch.distributed as dist
import wandb

from examples.trainers.deepspeed_on_cpu import config_for, deepspeed


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    stage: int = 2,
    until: int = 7,
    interval: int = 3,
    load: dict[str, Any] | None = None,
    tag: str | None = None,
    config: dict[str, Any] | None = None,
    logs: bool = False,
    converts: bool = False,
) -> None:
    deepspeed.init_distributed("gloo")
    if logs and dist.get_rank() == 0:
        wandb.init(dir=directory)
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(16, 256), torch.nn.Tanh(), torch.nn.Linear(256, 4))
    adam, settings = torch.optim.Adam(model.parameters(), lr=0.01), config_for(stage) | (config or {})
    engine = deepspeed.initialize(model=model, optimizer=adam, config=settings)[0]
    seen["losses"], checkpoints = {}, f"{directory}/checkpoints"
    try:
        _, state = engine.load_checkpoint(checkpoints, **load or {})
        for step in range((state or {}).get("step", 0) + 1, until + 1):
            batch = torch.randn(2, 16, generator=torch.Generator().manual_seed(10 * step + dist.get_rank()))
            engine.backward(loss := engine(batch).square().mean())
            engine.step()
            dist.all_reduce(total := loss.detach().double())
            seen["losses"][step] = total.item()
            if wandb.run:
                wandb.log({"loss": total.item()})
            if step % interval == 0 or step == until:
                engine.save_checkpoint(checkpoints, tag, client_state={"step": step})
        if converts:  # It reads `latest`, and maps the files into memory.
            from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

            seen["converted"] = get_fp32_state_dict_from_zero_checkpoint(checkpoints)
    finally:
        wandb.finish()
