"""What the node's own tools and files say of its hardware and software. No torch here."""
