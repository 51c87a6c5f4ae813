"""A model's losses under many directions, and the one place that writes its weights."""
