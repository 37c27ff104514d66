"""The machine that deploykit runs on: its devices, files, libraries and terminal."""
