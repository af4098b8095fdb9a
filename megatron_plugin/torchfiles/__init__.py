"""Single files in the format of `torch.save`."""
