"""Master, client, evaluator and ledger. Knows no transport."""
