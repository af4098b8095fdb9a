"""What Megatron and NeMo put in a checkpoint beside DCP's own files."""

FORMAT_FILE = "metadata.json"
COMMON_FILE = "common.pt"
COMMON_KEY = "common_state/shard_0_1"  # where newer releases keep the common state instead
INTEGRITY_FILE = "integrity.json"
TRAIN_STATE = "train_state.pt"
RUN_CONFIG = "run_config.yaml"
ARGUMENTS_PREFIX = "args"  # of the keys of the trainer's arguments, where they are among the shards
LEGACY_RANK_PREFIX = "mp_rank_"

LIGHTNING_STATE = "meta.pt"
LIGHTNING_PREFIX = "state_dict."  # of its tensors' keys
NEMO_WEIGHTS = "weights"
NEMO_MARKER = "-unfinished"
