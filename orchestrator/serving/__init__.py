"""The prediction server: its HTTP API and web page."""
