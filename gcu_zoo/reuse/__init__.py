"""What tells whether a result of the user's code would come out the same."""
