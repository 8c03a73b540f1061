"""What a plugin's author can build on. The suite takes any IPluginV3; none of this is required."""
