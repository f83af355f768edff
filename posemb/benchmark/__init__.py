"""Speed and memory on this device."""
