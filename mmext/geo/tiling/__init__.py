"""Where tiles lie, and which objects each shows."""
