"""What the user asked for: its shape, and how it is read and described."""
