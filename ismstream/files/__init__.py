"""Files: where they are kept, what they are called, and how rows stand in them."""
