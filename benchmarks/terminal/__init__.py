"""Published terminal tasks beside Harbor, and published agents through the gateway."""
