pytest_plugins = ["conformance.suite.plugin"]
