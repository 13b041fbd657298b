"""A device plugin of type GPU for machines that have none. docs/development.md has its limits."""
