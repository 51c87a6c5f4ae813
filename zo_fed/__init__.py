"""Zeroth-order federated fine-tuning: forward passes on the clients, scalars on the wire."""

__version__ = "0.1.0"
