"""Starting a script on several ranks: the command line, and local processes."""
