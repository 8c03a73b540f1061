"""The run of `conformance check`: it prepares a user's models, checks them, and hands over what passed."""
