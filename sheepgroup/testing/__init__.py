"""The simulator, the driver conformance kit and the pytest cluster fixture."""
