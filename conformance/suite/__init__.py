"""The suite as pytest sees it: options, collection, and the recording of a run."""
