"""The stages that the checks of a case share, and the workers that they run in."""
