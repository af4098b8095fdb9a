"""verl's checkpoint managers, and the trainers that drive them."""
