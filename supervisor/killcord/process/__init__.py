"""Starting, containing and killing an agent."""
