"""What a run leaves behind, and the rules that excuse known failures."""
