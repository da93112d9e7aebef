"""Where the tiles lie, and what each shows. May import the rooms labels and scenes."""
