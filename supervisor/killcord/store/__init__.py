"""The state folder: journal, checkpoint, sentinel and the contents kept whole."""
