"""The estimators: enumeration, rejection, and importance sampling with or without training."""
