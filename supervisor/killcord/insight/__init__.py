"""Status, logs, reports, the dashboard and exports. All of it only reads, outside the process that kills."""
