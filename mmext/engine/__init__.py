"""ResilientRunner and its loops. They need mmengine alone."""
