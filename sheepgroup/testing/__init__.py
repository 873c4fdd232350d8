"""The driver conformance kit and the pytest cluster fixture."""
