"""All that calls the driver. A cached model needs only this."""
