"""`check_resume=on`: compares a trainer's state after a resume with the checkpoint that it loaded."""
