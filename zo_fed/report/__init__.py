"""What a person sees and what a run folder tells about a run."""
