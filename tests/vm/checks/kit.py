"""The hardware kit."""
