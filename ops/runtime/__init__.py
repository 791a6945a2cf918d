"""The host side of the drivers: launch plans, kernel loading and the foreach fallback."""
