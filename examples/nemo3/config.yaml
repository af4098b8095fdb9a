# Settings of FastCheckpointCallback. With `fast_ckpt=null` the run is stock NeMo.
fast_ckpt:
  backend: auto
  fallback: true

model:
  hidden_size: 256
  optim:
    name: adam
    lr: 0.01

trainer:
  accelerator: cpu
  devices: 1
  max_steps: 5
  val_check_interval: 2
  log_every_n_steps: 1
  enable_progress_bar: false
  enable_model_summary: false
  logger: false  # exp_manager makes the loggers
  enable_checkpointing: false  # and the checkpoint callback

exp_manager:
  exp_dir: nemo_experiments
  name: tiny
  resume_if_exists: true
  resume_ignore_no_checkpoint: true
  create_tensorboard_logger: true
  create_wandb_logger: true
  wandb_logger_kwargs:
    project: fast-ckpt-example
    name: tiny
    offline: true
  checkpoint_callback_params:
    filename: "tiny--{val_loss:.4f}-{step}"
    save_top_k: 2
