# fast-ckpt tune --ranks 1
backend: buffered
writers: 4
block_size: 8MiB
files_per_rank: auto
