"""The rules and their state. Nothing here touches a clock, a file or a socket."""
