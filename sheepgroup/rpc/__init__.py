"""What both ends of a call share: generated stubs, credentials and channel options."""
