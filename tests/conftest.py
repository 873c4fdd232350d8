pytest_plugins = ["sheepgroup.testing.plugin"]
