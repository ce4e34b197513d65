"""The elementwise traversals in Triton. Import these modules only where Triton is installed."""
