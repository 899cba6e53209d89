"""From a model file and input shapes to programs. Nothing here touches a device."""
