"""What the counts of a few discrete variables allow of a query, as linear programs."""
