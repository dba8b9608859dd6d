"""A model's noise, as independent scalars with known quantiles."""
