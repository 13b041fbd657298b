"""What the reports have in common, and the report on traces."""
