"""What is checked: ops, models and graphs, with their ids."""
