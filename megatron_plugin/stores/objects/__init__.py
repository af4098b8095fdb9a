"""Buckets on S3, GCS and Azure. The clients of the `cloud` extra are imported at the first request.

Each rank sends one object in parts of 8 MiB, or larger ones where that would make over 10,000. A save
leaves 16 MiB of `staging_limit` to the client's own buffers. Loads are ranged reads of 8 MiB, in 128 MiB of
memory, or of one block if `staging_limit` is under 144 MiB. Deleting a checkpoint starts with `.metadata`.
The log is rewritten in the background for each line. Errors give the server's status and code but never its
reply, which may repeat a token.

One request may take a quarter of `timeout`, and 2 minutes at most. Obstore itself repeats a part for up to
4 minutes, but not after a `RequestTimeout`. On S3, a part that failed after 15 s or more is sent again with
a new signature. If it failed sooner, the entire object is sent again, provided that all its blocks are
still in memory. Otherwise the save fails.

Replacing `common.pt` takes a second request. In between, that file is missing, so that Megatron can't mix
two saves, and we load it from a hidden `.common.pt.*.stand-in.fast-ckpt-tmp`.
"""
