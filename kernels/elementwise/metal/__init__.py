"""The elementwise traversals in Metal."""
