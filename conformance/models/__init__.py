"""A user's saved model as a case: its files, its inputs, and the op to blame."""
