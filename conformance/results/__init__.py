"""What a run leaves behind, and how it is judged: files, rules, history, gates and the verdict."""
