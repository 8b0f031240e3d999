"""Outbound requests to user-supplied URLs: image downloads and webhooks."""
