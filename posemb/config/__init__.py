"""From a ConfigDict to checked settings and objects. Nothing below this layer sees one."""
