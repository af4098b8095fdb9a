"""A regular package, or the `examples` that NeMo 2 installs would hide these from the tests."""
