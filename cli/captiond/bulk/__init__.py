"""The client side of `captiond bulk`."""
