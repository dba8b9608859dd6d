"""Derivatives of an answer by parameters, thresholds and interventions: right, or refused."""
