"""The general engine: any model under probes, through its own forward."""
