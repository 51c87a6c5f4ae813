"""The mathematics: directions, estimators and update rules. No I/O."""
