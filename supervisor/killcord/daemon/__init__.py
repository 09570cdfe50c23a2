"""The supervisor: joins the socket, the engine, the journal and the kill."""
