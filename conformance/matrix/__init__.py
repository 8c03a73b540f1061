"""Op records, and the cases generated from them."""
