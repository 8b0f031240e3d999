"""Webhook endpoints, and the delivery of job and item events."""
