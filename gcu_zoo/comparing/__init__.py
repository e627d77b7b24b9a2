"""`compare`: a verdict on any task, from the user's own training function."""
