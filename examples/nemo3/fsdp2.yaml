# The same run with FSDP2 on two ranks: `python train.py --config-name fsdp2`.
defaults:
  - config
  - _self_

trainer:
  devices: 2
  strategy:
    _target_: lightning.pytorch.strategies.ModelParallelStrategy
    data_parallel_size: 2
    tensor_parallel_size: 1

exp_manager:
  checkpoint_callback_params:
    save_nemo_on_train_end: false  # rank 0 alone can't export a sharded model
