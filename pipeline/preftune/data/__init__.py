"""Users' files, tables, conversations and prompt sources. No torch."""
