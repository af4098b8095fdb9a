"""Buckets on S3, GCS and Azure. The clients of the `cloud` extra are imported at the first request."""
