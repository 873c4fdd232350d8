"""The conformance kit: subclass `sheepgroup.testing.conformance.suite.DriverConformance` to test a driver."""
