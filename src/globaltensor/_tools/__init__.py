"""Programs and tools built on the core, which never imports them."""
