"""What the bytes mean. Does no I/O."""
