"""The save driver: plans, the state of each save, and the saves that are pending."""
