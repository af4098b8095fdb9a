# fast-ckpt tune --ranks 1
backend: buffered
writers: 8
block_size: 2MiB
files_per_rank: 2
