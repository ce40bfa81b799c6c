"""The one-page summary: its words, its pictures and its layout."""
